cc_library(
    name = "base",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = ["//visibility:public"],
    deps = [
        "//proto:status_macros",
        "@conda//:absl",
        "@conda//:protobuf",
    ],
)
