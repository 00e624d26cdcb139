"""Runs clang-tidy on every source file, in parallel. A file that passed as it stands is skipped."""

import argparse
import hashlib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def inputs(path: Path, directories: list[Path], found: set[Path]) -> set[Path]:
    """Adds a file, and the project's own headers that it includes, to `found`."""
    found.add(path)
    for name in re.findall(r'^#include "(.+)"', path.read_text(), re.MULTILINE):
        for header in (directory / name for directory in directories):
            if header not in found and header.is_file():
                inputs(header, directories, found)
    return found


def python_headers(prefix: Path) -> list[Path]:
    packages = prefix / "lib/python3.12/site-packages"
    return [
        prefix / "include/python3.12",
        packages / "nanobind/include",
        packages / "numpy/_core/include",
    ]


def lint(source: Path, prefix: Path, generated: Path, cache: Path) -> bool:
    directories = [Path(), generated, Path("optimizer")]
    flags = ["-I.", "-idirafter", "optimizer", f"-isystem{generated}", f"-isystem{prefix}/include"]
    flags += ["-Wall", "-Wextra", "-Wthread-safety", "-Wno-missing-field-initializers"]
    if source.suffix == ".cc":
        flags += ["-std=c++20", "-DNDEBUG", "-DSPDLOG_COMPILED_LIB", "-DSPDLOG_FMT_EXTERNAL"]
        flags += [f"-isystem{path}" for path in python_headers(prefix)]
        # One SIMD target is enough: the others are the same text.
        flags += ["-DHWY_COMPILE_ONLY_STATIC"]
    digest = hashlib.sha256(repr([sys.executable, prefix, source]).encode())
    settings = [Path(__file__), Path(".clang-tidy")]
    for path in [
        *settings,
        *sorted(inputs(source, directories, set()), key=lambda p: p.parts[-2:]),
    ]:
        digest.update(path.read_bytes())
    passed = cache / digest.hexdigest()
    if passed.exists():
        return True
    result = subprocess.run(
        ["clang-tidy", "--quiet", source, "--", *flags], capture_output=True, text=True, check=False
    )
    if result.returncode == 0:
        passed.touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--prefix", "--generated", "--cache"):
        parser.add_argument(name, type=Path, required=True)
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", "*.cc", "*.c"]
    sources = [Path(name) for name in subprocess.check_output(listing, text=True).split()]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = list(
            pool.map(
                lambda s: lint(s, arguments.prefix, arguments.generated, arguments.cache), sources
            )
        )
    print(f"clang-tidy: {sum(results)} of {len(results)} files are clean")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
