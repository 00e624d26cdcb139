"""Fixtures for the Python tests, which `./dev test` runs with the built programs on PATH."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from local_cluster import LocalCluster

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    """Generates the stock Python client from the .proto files, as a user would."""
    directory = tempfile.TemporaryDirectory()
    config.add_cleanup(directory.cleanup)
    protoc = Path(os.environ["PROTOC"])
    plugin = f"--plugin=protoc-gen-grpc={protoc.with_name('grpc_python_plugin')}"
    outputs = [f"--python_out={directory.name}", f"--grpc_out={directory.name}"]
    files = [
        "proto/optimizer.proto",
        "proto/paramd.proto",
        "proto/pool.proto",
        "proto/state.proto",
        "proto/admin.proto",
        "proto/peer.proto",
    ]
    subprocess.run([protoc, "-I.", plugin, *outputs, *files], cwd=ROOT, check=True)
    sys.path.insert(0, directory.name)
    os.environ["PYTHONPATH"] += os.pathsep + directory.name


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="module")
def one_shard(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("one"), 1) as cluster:
        yield cluster


@pytest.fixture
def cluster(tmp_path):
    with LocalCluster(tmp_path / "cluster", 3) as cluster:
        yield cluster
