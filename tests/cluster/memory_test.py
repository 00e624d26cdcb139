"""--max-memory bounds the whole process, and a round gets its room before its first step."""

import concurrent.futures
import subprocess
import threading

import numpy as np
import pytest

import paramd
from local_cluster import LocalCluster
from processes import peak_mebibytes

ZERO = {"init": paramd.Constant(0), "optimizer": paramd.SGD(lr=1)}


def test_the_bookkeeping_of_many_small_tensors_counts(tmp_path):
    with LocalCluster(tmp_path, 1, ["--max-memory=128MiB"]) as cluster:
        client = paramd.Client(cluster.address)
        names = []
        with pytest.raises(paramd.ResourceExhaustedError, match="--max-memory"):
            while len(names) < 50_000:
                batch = [f"layer{len(names) + index}.weight" for index in range(500)]
                client.create_all([paramd.Parameter(name, shape=[16], **ZERO) for name in batch])
                names += batch
        # What has been accepted can be trained, saved and restored within the limit.
        client.push_pull({name: np.ones(16, np.float32) for name in names})
        client.save_snapshot("full")
        client.restore("full")
        assert len(names) >= 2000 and (client.pull(names[-1]) == -1).all()
        assert peak_mebibytes(cluster.processes[0].pid) <= 128


@pytest.mark.parametrize("transport", ["auto", "grpc"])
@pytest.mark.parametrize("kind", ["dense", "rows"])
def test_200_trainers_over_tls_stay_within_the_limit(tmp_path, monkeypatch, kind, transport):
    keys = tmp_path / "keys"
    subprocess.run(["paramctl", "credentials", keys], check=True, capture_output=True)
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(keys / "operator"))
    ones, ids = np.ones((1 << 14, 64), np.float32), np.arange(1 << 14)
    with LocalCluster(
        tmp_path, 1, ["--max-memory=256MiB", f"--credentials={keys}/shard"]
    ) as cluster:
        owner = paramd.Client(cluster.address)
        owner.create_all(
            [paramd.Parameter("dense", shape=ones.shape, **ZERO), paramd.Table("rows", 64, **ZERO)]
        )
        connected = threading.Barrier(200, timeout=120)

        def train(_):
            with paramd.Client(
                cluster.address, timeout=120, log=len, transport=transport
            ) as client:
                connected.wait()
                for _ in range(2):
                    client.push_pull({kind: ones if kind == "dense" else (ids, ones)})

        with concurrent.futures.ThreadPoolExecutor(200) as threads:
            list(threads.map(train, range(200)))
        assert (owner.pull(kind, None if kind == "dense" else ids) == -400).all()
        assert peak_mebibytes(cluster.processes[0].pid) <= 256


def test_a_job_whose_rounds_cannot_fit_is_refused_before_any_step(tmp_path):
    """Under torchrun, the number of trainers is in the clients and not in the mode."""
    gradients = {f"w{index}": np.ones(1 << 20, np.float32) for index in range(8)}
    tensors = [
        paramd.Parameter(name, shape=[1 << 20], mode=paramd.Sync(), **ZERO) for name in gradients
    ]
    with LocalCluster(tmp_path, 2, ["--max-memory=128MiB"]) as cluster:

        def train(rank, trainers):
            with paramd.Client(cluster.address, rank=rank, trainers=trainers, log=len) as client:
                client.create_all(tensors)
                client.push(gradients)

        with concurrent.futures.ThreadPoolExecutor(8) as threads:
            refusals = [threads.submit(train, rank, 8) for rank in range(8)]
            for refusal in (pushed.exception() for pushed in refusals):
                assert isinstance(refusal, paramd.ResourceExhaustedError) and not refusal.applied
                assert "a push from each of 8 trainers" in str(refusal)
            reader = paramd.Client(cluster.address)
            assert [tensor.step for tensor in reader.list()] == [0] * 8
            # The refused job has kept no room from a smaller one.
            list(threads.map(train, range(2), [2, 2]))
        assert all((reader.pull(name) == -1).all() for name in gradients)
