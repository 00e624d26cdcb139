"""Repositories that take every dependency from the conda environment, so Bazel downloads nothing."""

# Library -> the pkg-config packages that it links.
_LIBRARIES = {
    "absl": [
        "absl_check",
        "absl_cord",
        "absl_flat_hash_map",
        "absl_flat_hash_set",
        "absl_log_globals",
        "absl_log_initialize",
        "absl_log_sink_registry",
        "absl_random_random",
        "absl_statusor",
        "absl_str_format",
        "absl_synchronization",
    ],
    "cli11": [],
    "grpc": ["grpc++"],
    "grpc_reflection": ["grpc++"],
    "gtest": ["gmock_main"],
    "highway": ["libhwy"],
    "httplib": ["openssl"],
    "indicators": [],
    "json": [],
    "openssl": ["libcrypto"],
    "prometheus": [],
    "protobuf": ["protobuf"],
    "spdlog": ["spdlog"],
    "xxhash": ["libxxhash"],
}

# Libraries that pkg-config does not know.
_UNLISTED = {"prometheus": ["-lprometheus-cpp-core"], "grpc_reflection": ["-lgrpc++_reflection"]}

_DEFINES = {"spdlog": ["SPDLOG_COMPILED_LIB", "SPDLOG_FMT_EXTERNAL"]}

# The stable ABI lets one module serve Python 3.12 and every later one.
_PYTHON_RULES = """
cc_library(
    name = "nanobind",
    srcs = ["nanobind/src/nb_combined.cpp"],
    textual_hdrs = glob(["nanobind/src/*", "nanobind/include/**", "nanobind/ext/**", "python/**"]),
    includes = ["nanobind/include", "nanobind/ext/robin_map/include", "python"],
    defines = ["Py_LIMITED_API=0x030C0000"],
    copts = ["-w", "-fvisibility=hidden", "-fno-strict-aliasing"],
)
cc_library(name = "numpy", textual_hdrs = glob(["numpy_include/**"]), includes = ["numpy_include"])
"""

def _conda_impl(ctx):
    prefix = ctx.getenv("CONDA_PREFIX")
    if not prefix:
        fail("CONDA_PREFIX is not set: run Bazel as `./dev bazel ...`")
    ctx.symlink(prefix + "/bin", "bin")
    lines = [
        'package(default_visibility = ["//visibility:public"])',
        'exports_files(["bin/protoc"])',
    ]

    # The environment's compiler already searches its include directory.
    for name, packages in _LIBRARIES.items():
        linkopts = ["-pthread", "-Wl,--as-needed", "-Wl,-rpath,%s/lib" % prefix]
        if packages:
            found = ctx.execute([prefix + "/bin/pkg-config", "--libs"] + packages)
            if found.return_code:
                fail(found.stderr)
            linkopts += [flag for flag in found.stdout.strip().split(" ") if flag]
        linkopts += _UNLISTED.get(name, [])
        lines.append("cc_library(name = %r, linkopts = %r, defines = %r)" %
                     (name, linkopts, _DEFINES.get(name, [])))
    python = prefix + "/lib/python3.12/site-packages"
    ctx.symlink(prefix + "/include/python3.12", "python")
    ctx.symlink(python + "/nanobind", "nanobind")
    ctx.symlink(python + "/numpy/_core/include", "numpy_include")
    ctx.file("BUILD", "\n".join(lines) + _PYTHON_RULES)

_conda = repository_rule(implementation = _conda_impl)

def _stand_in_impl(ctx):
    lines = ["def %s(**kwargs):\n    native.%s(**kwargs)" % (r, r) for r in ctx.attr.forwarded]
    lines += ["def %s(**_):\n    pass" % rule for rule in ctx.attr.ignored]
    ctx.file(ctx.attr.file, "\n".join(lines) + "\n")
    ctx.file(ctx.attr.file.rpartition("/")[0] + "/BUILD" if "/" in ctx.attr.file else "BUILD")

# Stands in for a rule set that Bazel's own tools load, with the rules built into Bazel 7.
_stand_in = repository_rule(
    implementation = _stand_in_impl,
    attrs = {"file": attr.string(), "forwarded": attr.string_list(), "ignored": attr.string_list()},
)

# buildifier: disable=unnamed-macro
def conda_repositories():
    """Declares @conda, and the three repositories that Bazel would otherwise download."""
    _stand_in(
        name = "rules_cc",
        file = "cc/defs.bzl",
        forwarded = ["cc_library", "cc_binary", "cc_toolchain", "cc_toolchain_suite", "cc_proto_library"],
    )
    _stand_in(
        name = "rules_python",
        file = "python/defs.bzl",
        forwarded = ["py_binary", "py_library", "py_test"],
        ignored = ["py_runtime_pair"],
    )
    _stand_in(name = "bazel_skylib", file = "bzl_library.bzl", ignored = ["bzl_library"])
    _conda(name = "conda")
