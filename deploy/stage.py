"""Lays built files out as they are installed."""

import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parent.parent
PUBLIC_HEADERS = [
    *ROOT.glob("client/*.h"),
    ROOT / "client/updater/updater.h",
    ROOT / "proto/status_macros.h",
]


def version(built: Path) -> str:
    return subprocess.check_output([built / "client/ctl/paramctl", "--version"], text=True).split()[
        1
    ]


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def copy_binary(source: Path, target: Path, libraries: Path) -> None:
    """The copy finds its libraries relative to itself."""
    copy(source, target)
    target.chmod(0o755)
    path = libraries.relative_to(target.parent, walk_up=True)
    subprocess.run(
        ["patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{path}", target], check=True
    )


def copy_header(name: Path, built: Path, include: Path) -> None:
    """With those of the project's own that it includes."""
    if not (ROOT / name.parent).is_dir() or (include / name).exists():
        return
    source = (built if name.name.endswith(".pb.h") else ROOT) / name
    copy(source, include / name)
    for included in re.findall(r'^#include "(.+)"', source.read_text(), re.MULTILINE):
        copy_header(Path(included), built, include)


def copy_python(built: Path, packages: Path, programs: Path, libraries: Path) -> list[Path]:
    """Copies the Python package and the programs, and returns the binaries as they were built."""
    for source in (ROOT / "client/python/src/paramd").glob("*.*"):
        copy(source, packages / "paramd" / source.name)
    binaries = {
        built / "client/python/paramd/_native.abi3.so": packages / "paramd",
        built / "server/paramd": programs,
        built / "client/ctl/paramctl": programs,
    }
    for binary, directory in binaries.items():
        copy_binary(binary, directory / binary.name, libraries)
    return list(binaries)


def stage_prefix(built: Path, prefix: Path) -> None:
    """For a conda environment, which has the libraries that paramd needs."""
    lib = prefix / "lib"
    copy_python(built, lib / "python3.12/site-packages", prefix / "bin", lib)
    for library in (
        built / "client/libparamd.so",
        built / "optimizer/paddle/libpaddle_optimizer.so",
    ):
        copy_binary(library, lib / library.name, lib)
    for header in PUBLIC_HEADERS:
        copy_header(header.relative_to(ROOT), built, prefix / "include/paramd")
    copy(ROOT / "optimizer/paddle/optimizer.h", prefix / "include/paddle/optimizer.h")
    copy(ROOT / "deploy/conda/paramd-config.cmake", lib / "cmake/paramd/paramd-config.cmake")
    (lib / "pkgconfig").mkdir()
    (lib / "pkgconfig/paramd.pc").write_text(
        (ROOT / "deploy/conda/paramd.pc").read_text().replace("@VERSION@", version(built))
    )
    shared = prefix / "share/paramd"
    copy(ROOT / "LICENSE", shared / "LICENSE")
    for source in ROOT.glob("proto/*.proto"):
        copy(source, shared / "proto" / source.name)
    for name in ("recommender.py", "transformer.py"):
        copy(ROOT / "client/examples" / name, shared / "examples" / name)


def stage_wheel(built: Path, libraries: Path, directory: Path) -> None:
    """With a copy of each library from `libraries` that the binaries load."""
    package = directory / "paramd"
    for binary in copy_python(built, directory, package / "bin", package / "lib"):
        for name, found in re.findall(
            r"(\S+) => (/\S+)", subprocess.check_output(["ldd", binary], text=True)
        ):
            if Path(found).resolve().is_relative_to(libraries.resolve()):
                copy_binary(Path(found), package / "lib" / name, package / "lib")
    info = directory / f"paramd-{version(built)}.dist-info"
    copy(ROOT / "LICENSE", info / "LICENSE")
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: paramd\nVersion: {version(built)}\n"
        "Summary: A parameter server, and its Python client\nLicense: Apache-2.0\n"
        "Requires-Python: >=3.12\nRequires-Dist: numpy>=2\n"
        'Provides-Extra: torch\nRequires-Dist: torch>=2.4; extra == "torch"\n'
    )
    (info / "WHEEL").write_text(
        "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: cp312-abi3-linux_x86_64\n"
    )
    (info / "entry_points.txt").write_text(
        "[console_scripts]\nparamd = paramd._programs:paramd\nparamctl = paramd._programs:paramctl\n"
    )
