package(
    default_testonly = True,
    default_visibility = ["//tests:__subpackages__"],
)

cc_library(
    name = "support",
    hdrs = [
        "configs.h",
        "matchers.h",
    ],
    deps = [
        "//optimizer",
        "@conda//:gtest",
    ],
)

cc_library(
    name = "cluster",
    srcs = [
        "cluster.cc",
        "flaky_proxy.cc",
    ],
    hdrs = [
        "cluster.h",
        "counting.h",
        "flaky_proxy.h",
        "trainers.h",
    ],
    data = ["//server:paramd"],
    deps = [
        ":support",
        "//client",
    ],
)

cc_library(
    name = "fake_file_system",
    srcs = ["fake_file_system.cc"],
    hdrs = ["fake_file_system.h"],
    deps = ["//proto/storage"],
)

cc_library(
    name = "nodes",
    srcs = ["nodes.cc"],
    hdrs = ["nodes.h"],
    deps = [
        ":fake_file_system",
        ":support",
        "//server/api",
    ],
)

cc_binary(
    name = "counting_trainer",
    srcs = ["counting_trainer.cc"],
    deps = [":cluster"],
)

cc_binary(
    name = "libfaults.so",
    srcs = ["faults.c"],
    copts = ["-U_FORTIFY_SOURCE"],
    linkopts = ["-ldl"],
    linkshared = True,
)
