import uuid

import pytest

import paramd
from local_cluster import LocalCluster


@pytest.fixture(scope="package")
def three_shards(tmp_path_factory):
    with LocalCluster(tmp_path_factory.mktemp("three"), 3) as cluster:
        yield cluster


@pytest.fixture
def job(three_shards, monkeypatch):
    """Clients, also those of child processes, go to a job of the test's own."""
    monkeypatch.setenv("PARAMD_ENDPOINT", three_shards.address)
    monkeypatch.setenv("PARAMD_JOB", uuid.uuid4().hex)


@pytest.fixture
def client(job):
    with paramd.Client() as client:
        yield client
