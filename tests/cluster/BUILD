[cc_test(
    name = file.removesuffix(".cc"),
    srcs = [file],
    data = ["//tests/support:counting_trainer"],
    deps = [
        "//client/updater",
        "//tests/support:cluster",
    ],
) for file in glob(["*_test.cc"])]
