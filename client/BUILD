cc_library(
    name = "client",
    srcs = glob([
        "*.cc",
        "internal/**/*.cc",
    ]),
    hdrs = glob([
        "*.h",
        "internal/**/*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//optimizer",
        "//optimizer/paddle:messages",
        "//proto:admin_cc",
        "//proto/net",
        "//proto/storage",
        "@conda//:json",
    ],
    alwayslink = True,  # For libparamd.so.
)

# Not a cc_shared_library, which leaves out the link flags of the prebuilt libraries.
cc_binary(
    name = "libparamd.so",
    linkopts = [
        "-Wl,-soname,libparamd.so",
        "-Wl,--no-undefined",
    ],
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [
        ":client",
        "//client/updater",
    ],
)
