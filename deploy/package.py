"""`./dev package`, `./dev wheel` and `./dev install`."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import stage


def build_package(built: Path, channel: Path, scratch: Path) -> Path:
    """Adds the conda package to a local channel, and returns its file."""
    stage.stage_prefix(built, scratch / "stage")
    variables = {"PARAMD_STAGE": str(scratch / "stage"), "PARAMD_VERSION": stage.version(built)}
    command = [
        "rattler-build",
        "build",
        "--quiet",
        "--test=skip",
        "--package-format=conda:3",
        "--output-dir",
        str(scratch / "out"),
    ]
    subprocess.run(
        [*command, "--recipe", stage.ROOT / "deploy/conda"], env=os.environ | variables, check=True
    )
    for platform in ("linux-64", "noarch"):
        shutil.copytree(scratch / "out" / platform, channel / platform, dirs_exist_ok=True)
    return channel / next((scratch / "out").glob("linux-64/*.conda")).relative_to(scratch / "out")


def install(conda: str, package: Path, prefix: Path) -> None:
    exists = (prefix / "conda-meta").is_dir()
    channels = [
        "--override-channels",
        "--channel",
        package.parent.parent.as_uri(),
        "--channel",
        "conda-forge",
    ]
    # The version need not have changed since the last time.
    action = ["install", "--force-reinstall"] if exists else ["create"]
    subprocess.run(
        [conda, *action, "--yes", "--quiet", "--prefix", prefix, *channels, "paramd"],
        stdin=subprocess.DEVNULL,
        check=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--built", "--libraries", "--cache"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--conda", required=True)
    parser.add_argument("command", choices=["package", "wheel", "install"])
    parser.add_argument("target", type=Path)
    arguments = parser.parse_args()
    target = arguments.target.absolute()
    if (
        arguments.command == "install"
        and any(target.glob("*"))
        and not (target / "conda-meta").is_dir()
    ):
        sys.exit(
            f"{target} has files, and is no conda environment. Give a new directory, or an environment."
        )
    with tempfile.TemporaryDirectory(dir=arguments.cache) as name:
        scratch = Path(name)
        if arguments.command == "package":
            print(build_package(arguments.built, target, scratch))
        elif arguments.command == "wheel":
            stage.stage_wheel(arguments.built, arguments.libraries, scratch)
            target.mkdir(parents=True, exist_ok=True)
            subprocess.run(["wheel", "pack", "--dest-dir", target, scratch], check=True)
        else:
            install(
                arguments.conda,
                build_package(arguments.built, scratch / "channel", scratch),
                target,
            )
            print(f"paramd is in {target}/bin, with a Python that has the paramd package.")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # The program has said why.
