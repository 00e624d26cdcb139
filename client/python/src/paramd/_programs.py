"""Starts the programs that a wheel carries."""

import os
import sys
from pathlib import Path


def _run(name: str) -> None:
    os.execv(Path(__file__).parent / "bin" / name, [name, *sys.argv[1:]])


def paramd() -> None:
    _run("paramd")


def paramctl() -> None:
    _run("paramctl")
