"""Lets pip install from a checkout or a git URL, by way of `./dev wheel` (PEP 517)."""

import subprocess
from pathlib import Path


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    subprocess.run(["./dev", "wheel", wheel_directory], check=True)
    subprocess.run(["./dev", "bazel", "shutdown"], check=True)
    return next(Path(wheel_directory).glob("paramd-*.whl")).name
