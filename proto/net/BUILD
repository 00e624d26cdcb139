package(default_visibility = ["//visibility:public"])

# What code needs to be given a network, without gRPC.
INTERFACE = [
    "address",
    "credentials",
]

cc_library(
    name = "network",
    srcs = [name + ".cc" for name in INTERFACE],
    hdrs = [name + ".h" for name in INTERFACE] + ["network.h"],
    deps = ["//proto/storage"],
)

cc_library(
    name = "net",
    srcs = glob(
        ["*.cc"],
        exclude = [name + ".cc" for name in INTERFACE],
    ),
    hdrs = glob(["*.h"]),
    deps = [
        ":network",
        "@conda//:grpc",
    ],
)
