cc_binary(
    name = "paramd",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//server/http",
        "//server/rpc",
        "@conda//:cli11",
    ],
)
