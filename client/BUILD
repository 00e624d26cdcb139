cc_library(
    name = "client",
    srcs = glob([
        "*.cc",
        "internal/*.cc",
    ]),
    hdrs = glob([
        "*.h",
        "internal/*.h",
    ]),
    visibility = ["//visibility:public"],
    deps = [
        "//optimizer",
        "//optimizer/paddle:messages",
        "//proto:admin_cc",
        "//proto:stream",
        "//proto:transport",
        "@conda//:json",
    ],
)

cc_shared_library(
    name = "shared",
    shared_lib_name = "libparamd.so",
    user_link_flags = ["-Wl,-soname,libparamd.so"],
    visibility = ["//:__pkg__"],
    deps = [
        ":client",
        "//client/updater",
    ],
)
