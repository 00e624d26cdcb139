cc_binary(
    name = "paramctl",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//client",
        "@conda//:cli11",
        "@conda//:indicators",
        "@conda//:openssl",
    ],
)
