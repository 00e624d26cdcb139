"""Builds the fuzz targets with clang, ASan and UBSan, and runs them side by side."""

import argparse
import os
import re
import shutil
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent.parent

# The flags of Bazel's `sanitize` configuration.
SANITIZE = re.findall(
    r"--copt=(\S+)",
    "".join(re.findall(r"^build:sanitize .*\n", (ROOT / ".bazelrc").read_text(), re.M)),
)
COMPILE = [
    "-std=c++20",
    "-DNDEBUG",
    "-DSPDLOG_COMPILED_LIB",
    "-DSPDLOG_FMT_EXTERNAL",
    "-DHWY_COMPILE_ONLY_STATIC",
    # fmt has no constexpr under clang once the flags above have hidden __has_feature.
    "-DFMT_USE_CONSTEVAL=0",
]
SOURCES = [
    "proto/*.cc proto/base/*.cc proto/storage/*.cc proto/net/address.cc proto/net/credentials.cc",
    "optimizer/*.cc optimizer/rules/*.cc optimizer/paddle/config.cc optimizer/paddle/state.cc",
    "server/config_file.cc server/*/*.cc client/internal/files/safetensors.cc client/updater/config*.cc",
    "tests/support/fake_file_system.cc tests/support/nodes.cc",
]
MESSAGES = ["optimizer", "paramd", "pool", "state", "admin", "peer", "paddle", "updater"]
PACKAGES = "protobuf absl_random_random absl_flat_hash_set libhwy libxxhash spdlog libcrypto gmock"

HEADER = b'{"__metadata__":{"a":"b"},"w":{"dtype":"F16","shape":[1,2],"data_offsets":[0,4]}}'
USER_FILES = [
    struct.pack("<Q", len(HEADER)) + HEADER + b"abcd",
    b"\x02\x08\x03" + b"\x0a\x08\x08\x04\x12\x011\x12\x012" + b"\x12\x06\x12\x011\x12\x012",
    b"optimizer { adam { beta1: 2 } lr_schedule { warmup { length: 1 } piecewise { intervals {} } } }",
    b'optimizer { sgd {} cntk {} } groups { pattern: "*" init { uniform {} } optimizer { l1: 1 } }',
    b'{"optimizer": {"ftrl": {"lr": 1}}, "groups": [{"pattern": "*", "optimizer": {"lrDecay": -1}}]}',
]


def build(prefix, generated, cache, targets):
    def compile_one(source):
        out = cache / ("-".join(source.parts[-3:]) + ".o")
        includes = [
            f"-I{ROOT}",
            f"-I{generated}",
            f"-isystem{prefix}/include",
            "-include",
            "optimizer/targets.h",
        ]
        command = [
            "clang++",
            *COMPILE,
            *SANITIZE,
            "-fsanitize=fuzzer-no-link",
            *includes,
            "-c",
            source,
            "-o",
            out,
        ]
        subprocess.run(command, check=True)
        return out

    sources = [path for pattern in " ".join(SOURCES).split() for path in ROOT.glob(pattern)]
    sources += [generated / f"proto/{name}.pb.cc" for name in MESSAGES]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_one, [*targets, *sources]))
    libraries = subprocess.check_output(
        [prefix / "bin/pkg-config", "--libs", *PACKAGES.split()], text=True
    ).split()
    for target, own in zip(targets, objects, strict=False):
        link = [
            own,
            *objects[len(targets) :],
            *libraries,
            f"-Wl,-rpath,{prefix}/lib",
            "-o",
            cache / target.stem,
        ]
        subprocess.run(["clang++", *SANITIZE, "-fsanitize=fuzzer", *link], check=True)


def seed(cache):
    for name in ("stored_files_fuzzer", "user_files_fuzzer", "requests_fuzzer"):
        (cache / f"{name}.corpus").mkdir(exist_ok=True)
    golden = (path for path in (ROOT / "tests/proto/golden").rglob("*") if path.is_file())
    for index, path in enumerate(golden):
        shutil.copy(path, cache / f"stored_files_fuzzer.corpus/golden-{index}")
    for index, data in enumerate(USER_FILES):
        (cache / f"user_files_fuzzer.corpus/seed-{index}").write_bytes(data)


def main():
    parser = argparse.ArgumentParser(prog="./dev fuzz", description=__doc__)
    for name in ("--prefix", "--generated", "--cache"):
        parser.add_argument(name, type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("seconds", type=int, nargs="?", default=600)
    parser.add_argument("target", nargs="?", default="*", help="such as requests [all]")
    arguments = parser.parse_args()
    cache, targets = arguments.cache, sorted(ROOT.glob(f"tests/fuzz/{arguments.target}_fuzzer.cc"))
    cache.mkdir(parents=True, exist_ok=True)
    build(arguments.prefix, arguments.generated, cache, targets)
    seed(cache)

    def fuzz(target):
        limits = [f"-max_total_time={arguments.seconds}", "-max_len=4096", "-timeout=20"]
        command = [cache / target.stem, *limits, f"{target.stem}.corpus"]
        # The prebuilt libraries do not mark the containers that they resize.
        environment = os.environ | {"ASAN_OPTIONS": "detect_container_overflow=0"}
        result = subprocess.run(
            command,
            cwd=cache,
            env=environment,
            stderr=subprocess.PIPE,
            errors="replace",
            check=False,
        )
        print(
            f"{target.stem}:",
            *result.stderr.splitlines()[-2 if result.returncode == 0 else -60 :],
            sep="\n",
            flush=True,
        )
        return result.returncode

    with ThreadPoolExecutor(len(targets)) as pool:
        sys.exit(any(list(pool.map(fuzz, targets))))


if __name__ == "__main__":
    main()
