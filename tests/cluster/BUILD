[cc_library(
    name = file.removesuffix("_test.cc"),
    testonly = True,
    srcs = [file],
    data = ["//tests/support:counting_trainer"],
    deps = [
        "//client/updater",
        "//tests/support:cluster",
    ],
    alwayslink = True,
) for file in glob(["*_test.cc"])]

# With the default transport, which is shared memory here.
[cc_test(
    name = file.removesuffix(".cc"),
    deps = [file.removesuffix("_test.cc")],
) for file in glob(["*_test.cc"])]

# The tests with faults, again on each other Transport.
[cc_test(
    name = "%s_%s_test" % (name, transport),
    env = {
        "PARAMD_SOAK_FAULTS": "10",
        "PARAMD_TEST_TRANSPORT": number,
    },
    deps = [name],
) for name in [
    "restart",
    "snapshot",
    "soak",
    "sync",
    "teams_soak",
    "training",
] for transport, number in [
    ("tcp", "1"),
    ("grpc", "2"),
]]
