# Each output is the code blocks of one language in one page.
[genrule(
    name = out.replace(".", "_"),
    srcs = [page],
    outs = [out],
    cmd = "awk '/^```/ { inside = ($$0 == \"```%s\"); next } inside' $< > $@" % language,
) for page, language, out in [
    ("//docs:client.md", "cpp", "client.inc"),
    ("//docs:updater.md", "cpp", "updater.inc"),
    ("//docs:migrating.md", "c", "migrating.c"),
]]

filegroup(
    name = "generated",
    srcs = [
        "client.inc",
        "updater.inc",
    ],
)

cc_test(
    name = "examples_test",
    srcs = [
        "examples_test.cc",
        ":generated",
    ],
    deps = [
        "//client/updater",
        "//tests/support:cluster",
    ],
)

cc_test(
    name = "c_example_test",
    size = "small",
    srcs = ["migrating.c"],
    deps = ["//optimizer/paddle"],
)
