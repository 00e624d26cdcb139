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

cc_library(
    name = "contract",
    srcs = [
        "address.cc",
        "cords.cc",
        "layout.cc",
        "limits.cc",
        "machine.cc",
        "parallel.cc",
        "text.cc",
    ],
    hdrs = [
        "address.h",
        "bytes.h",
        "clock.h",
        "cords.h",
        "layout.h",
        "limits.h",
        "machine.h",
        "parallel.h",
        "placement.h",
        "status_macros.h",
        "text.h",
    ],
    deps = [
        ":paramd_cc",
        "@conda//:absl",
    ],
)

config_setting(
    name = "x86_64",
    values = {"cpu": "k8"},
)

cc_library(
    name = "hash",
    srcs = ["stream/hash.cc"],
    hdrs = ["stream/hash.h"],
    copts = select({
        ":x86_64": ["-mavx2"],
        "//conditions:default": [],
    }),
    visibility = ["//visibility:private"],
)

cc_library(
    name = "stream",
    srcs = glob(
        ["stream/*.cc"],
        exclude = ["stream/hash.cc"],
    ),
    hdrs = glob(
        ["stream/*.h"],
        exclude = ["stream/hash.h"],
    ),
    deps = [
        ":contract",
        ":hash",
        ":state_cc",
        "@conda//:xxhash",
    ],
)

cc_library(
    name = "credentials",
    srcs = ["credentials.cc"],
    hdrs = ["credentials.h"],
    deps = [":stream"],
)

cc_library(
    name = "transport",
    srcs = [
        "connection.cc",
        "frames.cc",
        "link.cc",
        "socket.cc",
        "transport.cc",
    ],
    hdrs = [
        "connection.h",
        "frames.h",
        "link.h",
        "socket.h",
        "transport.h",
    ],
    deps = [
        ":credentials",
        "@conda//:absl",
        "@conda//:grpc",
        "@conda//:protobuf",
    ],
)
