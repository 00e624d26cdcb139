cc_library(
    name = "pool",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//proto:contract",
        "//proto:pool_cc",
        "//server/health",
    ],
)
