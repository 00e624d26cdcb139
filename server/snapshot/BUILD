cc_library(
    name = "snapshot",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//server/health",
        "//server/training",
        "@conda//:spdlog",
    ],
)
