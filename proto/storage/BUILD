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
 visibility = ["//visibility:public"],
    srcs = glob(
        ["*.cc"],
        exclude = ["hash.cc"],
    ),
    hdrs = glob(
        ["*.h"],
        exclude = ["hash.h"],
    ),
    deps = [
        "//proto:contract",
        ":hash",
        "//proto:state_cc",
        "@conda//:xxhash",
    ],
)

