cc_library(
    name = "training",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//proto:admin_cc",
        "//proto:peer_cc",
        "//server/store",
        "@conda//:spdlog",
    ],
)
