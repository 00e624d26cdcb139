cc_library(
    name = "runtime",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//proto:admin_cc",
        "//proto/net:network",
        "//server/store",
        "@conda//:spdlog",
    ],
)
