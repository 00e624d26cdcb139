cc_binary(
    name = "paramd",
    srcs = [
        "flags.cc",
        "flags.h",
        "logging.cc",
        "logging.h",
        "main.cc",
        "placing.cc",
        "placing.h",
    ],
    visibility = ["//visibility:public"],
    deps = [
        "//server/http",
        "//server/rpc",
        "@conda//:cli11",
    ],
)
