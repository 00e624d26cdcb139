cc_library(
    name = "access",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//proto/net:network",
        "@conda//:openssl",
        "@conda//:spdlog",
    ],
)
