cc_binary(
    name = "paramd",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//server/api/http",
        "//server/api/rpc",
        "@conda//:cli11",
    ],
)
