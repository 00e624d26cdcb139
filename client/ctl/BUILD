cc_library(
    name = "command_line",
    hdrs = ["command_line.h"],
    visibility = [
        "//client:__subpackages__",
        "//tests/simulation:__pkg__",
    ],
    deps = [
        "//proto:contract",
        "@conda//:cli11",
    ],
)

cc_binary(
    name = "paramctl",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["command_line.h"],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":command_line",
        "//client",
        "@conda//:indicators",
        "@conda//:openssl",
    ],
)
