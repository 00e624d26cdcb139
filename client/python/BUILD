cc_binary(
    name = "paramd/_native.abi3.so",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = ["-fvisibility=hidden"],
    linkopts = ["-Wl,--exclude-libs,ALL"],
    linkshared = True,
    deps = [
        "//client",
        "@conda//:nanobind",
        "@conda//:numpy",
    ],
)

SOURCES = glob(["src/paramd/*"])

# With the module beside them, the output directory can go on PYTHONPATH.
genrule(
    name = "sources",
    srcs = SOURCES,
    outs = [file.removeprefix("src/") for file in SOURCES],
    cmd = "cp $(SRCS) $(RULEDIR)/paramd/",
)

filegroup(
    name = "python",
    srcs = [
        ":paramd/_native.abi3.so",
        ":sources",
    ],
    visibility = ["//visibility:public"],
)
