"""Changing the number of shards, on real daemons and a real etcd."""

import concurrent.futures
import json
import signal
import subprocess

import numpy as np
import pytest

import counting
import paramd
from counting import MODES, Trainers
from local_cluster import LocalCluster
from pool import LocalPool, eventually


def train(client, going):
    """One trainer with every kind of tensor. Returns its steps, and a sum of all that it has read."""
    random = np.random.default_rng(7)
    adam = {"optimizer": paramd.Adam(lr=0.1)}
    client.create("dense", random.normal(size=3_000_000).astype(np.float32), **adam)
    client.create("sync", np.zeros(900_000, np.float32), mode=paramd.Sync(1), **adam)
    client.create_table("rows", 8, optimizer=paramd.Adagrad(lr=0.1))
    client.create_table("forgets", 2, admit_after=2, expire_after=9, mode=paramd.Sync(1), **adam)
    client.assign("rows", random.normal(size=(300_000, 8)), ids=range(300_000))
    dense = random.normal(size=3_000_000).astype(np.float32)
    steps, seen = 0, 0.0
    while going(steps):
        if steps % 10 == 0:
            client.create(f"late-{steps}", dense[:300_000], **adam)
        ids = random.integers(400_000, size=2000)
        seen += client.pull("rows", ids).sum(dtype=float)
        gradients = {
            "dense": dense,
            "sync": dense[:900_000],
            "rows": (ids, dense[:16_000].reshape(-1, 8)),
        }
        gradients["forgets"] = (ids % 9000, dense[:4000].reshape(-1, 2))
        seen += client.push_pull(gradients)["dense"].sum(dtype=float)
        steps += 1
    return steps, seen


@pytest.mark.parametrize("encoding", [None, "int8"])
def test_two_shards_become_five_and_then_one_as_if_nothing_had_happened(tmp_path, encoding):
    options = {"gradient_encoding": encoding}
    with LocalPool(tmp_path, 2, 7) as pool, concurrent.futures.ThreadPoolExecutor() as threads:
        progress = [0]

        def resize():
            for shards in (5, 1):
                eventually(lambda goal=progress[0] + 3: progress[0] > goal)
                pool.ctl("resize", str(shards), "--yes")
                assert len(pool.seats()) == shards
                pool.digest()

        def going(steps):
            progress[0] = steps
            return not resized.done()

        resized = threads.submit(resize)
        client = paramd.Client(pool.address, **options)
        steps, seen = train(client, going)
        resized.result()
        digest, rows = pool.digest(), client.describe("rows").rows
    with LocalCluster(tmp_path / "plain", 1) as cluster:
        client = paramd.Client(cluster.address, **options)
        assert train(client, lambda step: step < steps) == (steps, seen)
        assert (client.digest(), client.describe("rows").rows) == (digest, rows)


@pytest.mark.parametrize("mode", MODES)
def test_several_trainers_lose_nothing_and_the_new_shards_have_standbys(tmp_path, mode):
    with LocalPool(tmp_path, 1, 6) as pool, Trainers(pool.address, MODES[mode]) as trainers:
        for shards in (3, 2):
            trainers.client.resize(shards)
            pool.kill(victim := pool.holder(shards - 1))
            trainers.await_steps()
            pool.start(victim)
            pool.digest()


def test_the_plan_is_shown_and_nothing_moves_unless_it_is_confirmed(tmp_path):
    with LocalPool(tmp_path, 2, 3) as pool:
        counting.create(paramd.Client(pool.address))

        def resize(*arguments):
            command = ["paramctl", "--endpoint", pool.address, "resize", *arguments]
            return subprocess.run(command, input="no\n", capture_output=True, text=True)

        declined = resize("3")
        assert declined.returncode == 7 and "1365 of 4096 slots move" in declined.stdout
        assert "to have a standby: 0, 1, 2." in declined.stdout
        assert "4 shards need as many processes, and the pool has 3" in resize("4", "-y").stderr
        assert "from 1 to 1024" in resize("0", "-y").stderr
        assert "has 2 shards already" in resize("2").stdout
        assert json.loads(resize("1", "-y", "--json").stdout)["moves"][0]["slots"] == 2048


def test_older_snapshots_restore_after_resizes_and_failovers(tmp_path):
    with LocalPool(tmp_path, 2, 6) as pool:
        client = paramd.Client(pool.address, log=len)
        counting.create(client)
        for pushes, shards in enumerate((3, 1, 2), 1):
            counting.push(client)
            client.save_snapshot(f"after-{pushes}")
            client.resize(shards)
        pool.wait()
        for number in [pool.holder(0), pool.holder(1)]:
            pool.kill(number)
        for pushes in (1, 2, 3):
            client.restore(f"after-{pushes}")
            assert counting.count(client) == pushes
        client.copy_snapshot("after-2", tmp_path / "copy")
        client.export_weights(tmp_path / "weights")
    with LocalCluster(tmp_path / "plain", 2) as cluster:
        client = paramd.Client(cluster.address)
        client.restore_from(tmp_path / "copy")
        assert counting.count(client) == 2


def test_a_push_that_timed_out_is_finished_after_a_resize(tmp_path):
    with LocalPool(tmp_path, 1, 2) as pool:
        client = paramd.Client(pool.address, timeout=1, transport="tcp")
        counting.create(client)
        counting.push(client)
        pool.stop(pool.holder(0, "standby"))
        pool.stop(pool.holder(0))
        with pytest.raises(paramd.Error, match="the push is kept"):
            counting.push(client)
        for number in (0, 1):
            pool.start(number)
        pool.wait()
        pool.ctl("resize", "2", "--yes")
        assert counting.push(client).max() == -3 and counting.count(client) == 3


def test_a_resize_that_does_not_fit_is_rolled_back_and_a_grown_cluster_frees_memory(tmp_path):
    with LocalPool(tmp_path, 1, 2, ["--max-memory=188MiB"]) as pool:
        client = paramd.Client(pool.address)
        client.create_table("t", 64, optimizer=paramd.SGD(lr=1))
        client.create("w", shape=[1 << 22], init=paramd.Constant(1), optimizer=paramd.SGD(lr=1))
        client.assign("t", np.ones((250_000, 64)), ids=range(250_000))
        before = pool.status()["shards"][0]["memory_bytes"]
        client.resize(2)
        assert pool.status()["shards"][0]["memory_bytes"] < 0.6 * before
        client.assign("t", np.ones((250_000, 64)), ids=range(250_000, 500_000))
        digest = client.digest()
        with pytest.raises(paramd.Error, match="--max-memory"):
            client.resize(1)
        assert pool.digest() == digest and len(pool.seats()) == 2
        eventually(lambda: client.describe("t").rows == 500_000)


@pytest.mark.parametrize("victim", ["leader", "new shard"])
def test_an_interrupted_resize_is_rolled_back_and_then_finished(tmp_path, victim):
    with LocalPool(tmp_path, 1, 4) as pool, Trainers(pool.address) as trainers:
        spares = [
            pool.addresses.index(spare["address"]) for spare in pool.status()["pool"]["spares"]
        ]
        leader = pool.holder(0)
        trainers.client.create(
            "big", shape=[1 << 26], init=paramd.Constant(1), optimizer=paramd.SGD(lr=1)
        )
        with concurrent.futures.ThreadPoolExecutor() as threads:
            resized = threads.submit(trainers.client.resize, 2)
            eventually(lambda: "resizing from" in pool.log(leader).read_text())
            pool.processes[leader if victim == "leader" else spares[0]].send_signal(signal.SIGKILL)
            resized.result()
        logs = "".join(pool.log(number).read_text() for number in pool.processes)
        assert logs.count("resizing from") >= 2, "the first try was not interrupted"
        assert logs.count("the cluster has 2 shards now") == 1
        trainers.await_steps()
        assert len(pool.seats()) == 2 and (trainers.client.pull("big") == 1).all()
        pool.digest()
