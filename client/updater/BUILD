cc_library(
    name = "updater",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = [
        "//client",
        "//proto:updater_cc",
    ],
    alwayslink = True,  # For libparamd.so.
)
