load(":generate.bzl", "proto_library_cc")

package(default_visibility = ["//visibility:public"])

proto_library_cc(name = "optimizer")

proto_library_cc(name = "paddle")

proto_library_cc(name = "pool")

proto_library_cc(name = "etcd")

proto_library_cc(
    name = "updater",
    imports = [
        "optimizer",
        "paramd",
    ],
)

proto_library_cc(
    name = "paramd",
    imports = ["optimizer"],
)

proto_library_cc(
    name = "state",
    imports = [
        "optimizer",
        "paramd",
    ],
)

proto_library_cc(
    name = "admin",
    imports = [
        "optimizer",
        "paramd",
        "pool",
        "state",
    ],
)

proto_library_cc(
    name = "peer",
    imports = [
        "admin",
        "optimizer",
        "paramd",
        "pool",
        "state",
    ],
)

# For tools that compile outside Bazel.
filegroup(
    name = "generated",
    srcs = [file.replace(".proto", "_sources") for file in glob(["*.proto"])],
)

# Users include this header, so it keeps its place.
cc_library(
    name = "status_macros",
    hdrs = ["status_macros.h"],
    deps = ["@conda//:absl"],
)

cc_library(
    name = "contract",
    srcs = [
        "layout.cc",
        "limits.cc",
    ],
    hdrs = [
        "counts.h",
        "layout.h",
        "limits.h",
        "placement.h",
    ],
    deps = [
        ":paramd_cc",
        "//proto/base",
    ],
)
