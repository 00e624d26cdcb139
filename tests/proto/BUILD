cc_test(
    name = "proto_test",
    size = "small",
    srcs = glob(["*_test.cc"]),
    deps = [
        "//proto/net:network",
        "//tests/support",
    ],
)
