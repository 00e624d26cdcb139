"""What a call reports is what has happened, and what the leader is asked to do takes linear work."""

import concurrent.futures
import json
import subprocess
import sys

import pytest
from proto import paramd_pb2 as pb

import counting
import paramd
from counting import counted
from faults import FaultyCluster
from local_cluster import LocalCluster
from pool import eventually
from stock import StockClient, paramctl


@pytest.fixture
def two(tmp_path):
    with LocalCluster(tmp_path, 2) as cluster:
        yield cluster


def crash(cluster, shard):
    cluster.processes[shard].kill()
    cluster.processes[shard].wait()


def counts(cluster):
    return set(-paramd.Client(cluster.address, log=len).pull("t", counting.IDS).ravel())


@pytest.mark.parametrize("mode", [None, paramd.Sync()])
def test_a_push_that_a_crashed_shard_has_missed_says_so(two, mode):
    client = paramd.Client(two.address, timeout=60, log=len)
    counting.create(client, mode)
    counting.push(client)
    client.save_snapshot("one")
    counting.push(client)
    crash(two, 1)
    leader = StockClient(two.address)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        pushed = threads.submit(counting.push, client)
        eventually(lambda: leader.describe("t").step == 3)
        two.start(1)
        with pytest.raises(paramd.DataLossError, match="the other shards have applied it") as told:
            pushed.result()
    assert told.value.applied and counts(two) == {1, 3}
    client.flush()
    counting.push(client)
    assert counts(two) == {2, 4}


@pytest.mark.parametrize("call", ["push", "flush", "close"])
def test_a_crash_between_two_pushes_is_told_by_whichever_call_comes_next(two, call):
    client = counted(two, 1)
    client.save_snapshot("one")
    counting.push(client)
    crash(two, 1)
    two.start(1)
    two.wait()
    with pytest.raises(paramd.DataLossError, match="went back to snapshot 'one'") as told:
        counting.push(client) if call == "push" else getattr(client, call)()
    assert not told.value.applied and counts(two) == {1, 2}
    client.close()


RANK = """
import os, signal, sys, time
import numpy as np, paramd
rank, first_life = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
if not first_life:
    time.sleep(float(sys.argv[2 + rank]))
with paramd.Client(sys.argv[1], log=len) as client:
    client.create("w", np.zeros(1, "f"), optimizer=paramd.SGD(lr=1), mode=paramd.Sync(dead_seconds=2))
    for step in range(int(client.record("w") or 0), 10):
        if first_life and rank == 1 and step == 5:
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        client.push({"w": [6 * rank]}, record=b"%d" % (step + 1))
"""


@pytest.mark.parametrize("delays", [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_ranks_that_torchrun_restarts_count_each_gradient_once(two, tmp_path, delays):
    """The new ranks come before or after the old ones are dropped."""
    script = tmp_path / "rank.py"
    script.write_text(RANK)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    options = ["--nproc-per-node=2", "--max-restarts=1", script, two.address, *map(str, delays)]
    subprocess.run([*launcher, *options], check=True, capture_output=True, timeout=120)
    client = paramd.Client(two.address)
    assert (client.pull("w"), client.describe("w").step) == (-30, 10)


def test_a_load_that_races_with_a_push_leaves_the_shards_at_one_step(two):
    loader, pusher = StockClient(two.address), StockClient(two.address)
    loader.create("w", "optimizer { sgd {} } init { constant {} } shape: 1")

    def send(client, shard, **fields):
        client.stubs[shard].Push(pb.PushRequest(trainer=client.trainer, sequence=1, **fields))

    load = {"kind": "LOAD", "steps": [pb.Step(name="w", count=100)]}
    push = {"steps": [pb.Step(name="w")]}
    send(pusher, 1, **push)
    send(loader, 1, **load)
    send(loader, 0, **load)
    send(pusher, 0, **push)
    request = pb.DescribeRequest(names=["w"])
    eventually(
        lambda: len({stub.Describe(request).tensors[0].step for stub in loader.stubs}) == 1, 10
    )


def test_the_memory_of_a_creator_that_has_died_is_freed(two):
    def memory():
        status = paramctl("--endpoint", two.address, "--json", "status").stdout
        return sum(shard["memory_bytes"] for shard in json.loads(status)["shards"])

    definition = pb.Definition(name="w", shape=[10_000_000])
    StockClient(two.address).stubs[0].Create(pb.CreateRequest(definitions=[definition], creator=1))
    assert memory() >= 40_000_000
    eventually(lambda: memory() == 0, 30)


def ledger_version(cluster):
    return max(
        int(file.name) for file in (cluster.data_dir(0) / "ledger").iterdir() if file.name.isdigit()
    )


def test_many_tensors_are_removed_with_one_change_of_the_ledger(two):
    client = paramd.Client(two.address)
    tensors = [
        paramd.Parameter(f"w{index}", shape=[1], init=paramd.Constant(0)) for index in range(300)
    ]
    client.create_all([*tensors, paramd.Alias("a", tensors[0])])
    before = ledger_version(two)
    assert paramctl("--endpoint", two.address, "rm", "--yes", "w1", "w0").returncode == 5
    assert len(client.list()) == 301
    assert two.ctl("rm", "--all", "--yes") == "removed 301 tensors\n"
    assert client.list() == [] and ledger_version(two) == before + 1


def test_the_automatic_snapshots_of_many_jobs_share_their_changes_of_the_ledger(tmp_path):
    jobs = [f"job{number}" for number in range(100)]
    with LocalCluster(tmp_path, 1, ["--snapshot-interval=0"]) as cluster:
        for job in jobs:
            StockClient(cluster.address, job).create("t", "dim: 1")
        cluster.processes[0].terminate()
        cluster.processes[0].wait()
        before = ledger_version(cluster)
        cluster.flags = ["--snapshot-interval=1s"]
        cluster.start(0)
        eventually(lambda: cluster.log(0).read_text().count("saved snapshot") == len(jobs))
        assert ledger_version(cluster) - before < len(jobs) / 4
        assert len(paramd.Client(cluster.address, job=jobs[50]).list_snapshots()) == 1


def test_a_new_leader_does_not_start_the_snapshot_interval_afresh(tmp_path):
    with FaultyCluster(tmp_path, 1, ["--snapshot-interval=100s"]) as cluster:
        client = counted(cluster, 1)
        cluster.processes[0].terminate()
        cluster.processes[0].wait()
        cluster.faults[0].step_clock(100)
        cluster.start(0)
        eventually(client.list_snapshots, 50)
