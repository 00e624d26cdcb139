cc_library(
    name = "cluster",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//proto:admin_cc",
        "//proto:peer_cc",
        "//server/access",
        "//server/health",
        "//server/pool",
        "//server/snapshot",
    ],
)
