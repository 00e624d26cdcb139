# `./dev fuzz` links these with libFuzzer. Here they are only kept compiling.
cc_library(
    name = "fuzzers",
    testonly = True,
    srcs = glob(["*_fuzzer.cc"]),
    linkstatic = True,
    deps = [
        "//client/updater",
        "//server/api",
        "//tests/support:nodes",
    ],
)
