package(default_testonly = True)

cc_library(
    name = "simulation",
    srcs = glob(
        ["*.cc"],
        exclude = [
            "*_test.cc",
            "main.cc",
            "scenario.cc",
        ],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["scenario.h"],
    ),
    deps = [
        "//client",
        "//server/api",
        "//tests/support:fake_file_system",
    ],
    alwayslink = True,  # For the sanitizer's hook in fiber.cc.
)

cc_library(
    name = "main",
    srcs = ["main.cc"],
    deps = [
        ":simulation",
        "//client/ctl:command_line",
    ],
)

cc_binary(
    name = "simulate",
    deps = [":main"],
)

# A few seeds, for `./dev sanitize`. simulate_test.py runs many more.
cc_test(
    name = "seeds_test",
    args = ["--count=60"],
    deps = [":main"],
)

cc_library(
    name = "scenario",
    srcs = ["scenario.cc"],
    hdrs = ["scenario.h"],
    deps = [
        ":simulation",
        "@conda//:gtest",
    ],
)

[cc_test(
    name = file.removesuffix(".cc"),
    srcs = [file],
    deps = [":scenario"],
) for file in glob(["*_test.cc"])]
