cc_library(
    name = "membership",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//proto:etcd_cc",
        "//proto:pool_cc",
        "//server/runtime",
    ],
)
