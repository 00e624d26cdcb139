config_setting(
    name = "x86_64",
    values = {"cpu": "k8"},
)

cc_library(
    name = "hash",
    srcs = ["hash.cc"],
    hdrs = ["hash.h"],
    copts = select({
        ":x86_64": ["-mavx2"],
        "//conditions:default": [],
    }),
    visibility = ["//visibility:private"],
)

cc_library(
    name = "storage",
    srcs = glob(
        ["*.cc"],
        exclude = ["hash.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["hash.h"],
    ),
    visibility = ["//visibility:public"],
    deps = [
        ":hash",
        "//proto:contract",
        "//proto:state_cc",
        "@conda//:xxhash",
    ],
)
