package(default_visibility = [
    "//client:__subpackages__",
    "//optimizer:__subpackages__",
    "//server:__subpackages__",
    "//tests:__subpackages__",
])

# Highway compiles these once for each SIMD target, by having each include itself.
PER_TARGET = glob(["rules/*.cc"]) + [
    "encoding.cc",
    "gradient.cc",
    "initializer.cc",
]

cc_library(
    name = "optimizer",
    srcs = glob([
        "*.cc",
        "rules/*.cc",
    ]),
    hdrs = glob(
        ["*.h"],
        exclude = ["*-inl.h"],
    ),
    copts = [
        "-O3",
        # Also for a workspace that depends on this one, and has other flags.
        "-ffp-contract=off",
        "-include",
        "optimizer/targets.h",
    ],
    textual_hdrs = PER_TARGET + ["kernel-inl.h"],
    deps = [
        "//proto:contract",
        "@conda//:highway",
    ],
)
