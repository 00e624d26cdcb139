genrule(
    name = "page",
    srcs = glob(["page/*"]),
    outs = ["page.inc"],
    cmd = """for file in $(SRCS); do
      printf '{"%s", R"page(' "$$(basename $$file)"; cat $$file; echo ')page"},'
    done > $@""",
    visibility = ["//visibility:public"],
)

cc_library(
    name = "http",
    srcs = glob(["*.cc"]) + ["page.inc"],
    hdrs = glob(["*.h"]),
    visibility = ["//server:__pkg__"],
    deps = [
        "//server/api",
        "@conda//:httplib",
        "@conda//:prometheus",
    ],
)
