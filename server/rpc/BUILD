cc_library(
    name = "rpc",
    srcs = glob(["*.cc"]),
    hdrs = glob(["*.h"]),
    visibility = [
        "//server:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [
        "//proto:etcd_cc",
        "//proto/net",
        "//server/cluster",
        "@conda//:grpc_reflection",
    ],
)
