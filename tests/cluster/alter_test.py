"""Deleted rows, loaded rows and altered tensors, through restarts, takeovers and resizes."""

import concurrent.futures

import numpy as np
import pytest
from proto import paramd_pb2 as pb

import counting
import paramd
from local_cluster import LocalCluster
from pool import LocalPool
from stock import StockClient

IDS = np.arange(3000)


def create(client):
    client.create("w", np.ones(600_000, np.float32), optimizer=paramd.SGD(momentum=0.5))
    client.create_table("t", 3, optimizer=paramd.Adagrad(), admit_after=2)


def train(client, steps=2):
    for step in range(steps):
        ids = IDS[step % 2 * 500 :]
        client.push({"w": np.ones(600_000, np.float32), "t": (ids, np.ones((len(ids), 3)))})


def edit(client, turn):
    """Every verb that changes a tensor, with another result for each turn."""
    train(client)
    client.delete("t", IDS[turn::3])
    optimizer = [paramd.Adam(), paramd.RMSprop(momentum=0.1), paramd.AdamW()][turn % 3]
    client.alter("w", optimizer=optimizer, mode=paramd.Sync(1) if turn % 2 else paramd.Mode())
    client.alter("t", optimizer=optimizer, expire_after=3 * (turn % 2))
    train(client)
    client.assign_state("t", client.pull_state("t", IDS[:900]) + 1, 3 + turn, ids=IDS[:900] * 7)
    client.alter("t", optimizer=optimizer.replace(lr=0.5), init=paramd.Constant(turn))
    train(client, 1)
    client.delete("t", IDS[turn::5])


def test_standbys_takeovers_and_resizes_give_what_one_shard_does(tmp_path):
    with LocalPool(tmp_path, 2, 5) as pool, LocalCluster(tmp_path / "plain", 1) as plain:
        client, oracle = paramd.Client(pool.address, log=len), paramd.Client(plain.address)
        create(client)
        create(oracle)
        events = [
            lambda: pool.kill(pool.holder(0)),
            lambda: client.resize(3),
            lambda: client.resize(1),
        ]
        for turn, event in enumerate(events):
            edit(client, turn)
            edit(oracle, turn)
            assert pool.digest() == oracle.digest()
            event()
            assert pool.digest() == oracle.digest()


def test_edits_during_a_resize_count_once(tmp_path):
    with LocalPool(tmp_path, 1, 3) as pool, LocalCluster(tmp_path / "plain", 1) as plain:
        client, oracle = paramd.Client(pool.address, log=len), paramd.Client(plain.address)
        create(client)
        create(oracle)
        operator, turns = paramd.Client(pool.address), 0
        with concurrent.futures.ThreadPoolExecutor() as threads:
            resized = threads.submit(lambda: [operator.resize(shards) for shards in (3, 2)])
            while not resized.done():
                edit(client, turns % 6)
                turns += 1
            resized.result()
        for turn in range(turns):
            edit(oracle, turn % 6)
        assert pool.digest() == oracle.digest()


def test_rounds_lose_nothing_when_the_leader_dies_among_alterations(tmp_path):
    with (
        LocalPool(tmp_path, 2, 4) as pool,
        counting.Trainers(pool.address, counting.MODES["sync"]) as trainers,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):

        def fail_over():
            trainers.await_steps()
            pool.kill(pool.holder(0))
            trainers.await_steps()

        failed_over, turns = threads.submit(fail_over), 0
        while not failed_over.done():
            turns += 1
            # So small a momentum changes how the state is stored, and no weight.
            optimizer = paramd.SGD(lr=1, momentum=turns % 2 * 1e-30)
            trainers.client.alter("wt"[turns // 2 % 2], optimizer=optimizer)
            trainers.await_steps(1)
        failed_over.result()
        assert pool.digest()


def restart(cluster, shards, *, kill):
    for shard in shards:
        (cluster.processes[shard].kill if kill else cluster.processes[shard].terminate)()
        cluster.processes[shard].wait()
    for shard in shards:
        cluster.start(shard)
    cluster.wait()
    return paramd.Client(cluster.address, log=len)


def test_a_stop_a_snapshot_and_a_restore_keep_every_edit(cluster):
    client = paramd.Client(cluster.address, log=len)
    create(client)
    edit(client, 0)
    client.save_snapshot("old")
    old, definition = client.digest(), client.describe("t").definition
    edit(client, 1)
    new = client.digest()
    client = restart(cluster, range(3), kill=False)
    assert client.digest() == new
    client.save_snapshot("new")
    client = restart(cluster, range(3), kill=True)
    assert client.digest() == new
    client.restore("old")
    assert (client.digest(), client.describe("t").definition) == (old, definition)


def test_a_crashed_shard_alters_what_it_had_saved_before(cluster):
    client = paramd.Client(cluster.address, log=len)
    create(client)
    train(client)
    client.save_snapshot("before", replace=True)
    client.save_snapshot("before", replace=True)
    client.alter("w", optimizer=paramd.RMSprop(momentum=0.5), mode=paramd.Sync(1))
    client.alter("t", optimizer=paramd.Adam(), expire_after=5)
    digest = client.digest()
    for shard in (1, 0):
        client = restart(cluster, [shard], kill=True)
        assert client.digest() == digest
    client.restore("before", shard=2)
    assert client.digest() == digest


def test_a_snapshot_that_overlaps_an_alteration_still_saves_a_crashed_shard(cluster):
    client = counting.counted(cluster, 1)
    client.create("large", shape=[20_000_000], init=paramd.Constant(1))
    operator, turns = paramd.Client(cluster.address), 0
    with concurrent.futures.ThreadPoolExecutor() as threads:
        saved = threads.submit(client.save_snapshot, "only")
        while not saved.done():
            turns += 1
            operator.alter("t", expire_after=turns % 2 * 100)
        saved.result()
    assert counting.count(restart(cluster, [1], kill=True)) == 1


def test_an_alteration_waits_for_the_rest_of_a_slow_push(one_shard):
    client = paramd.Client(one_shard.address, job="slow", timeout=3)
    client.create_table("t", 1, optimizer=paramd.SGD(lr=1), init=paramd.Constant(0))
    stock = StockClient(one_shard.address, job="slow")
    generation = stock.describe("t").generation

    def send(part):
        piece = pb.Piece(generation=generation, ids=[part], size=4)
        header = {"caller": stock.caller, "trainer": 1, "sequence": 1, "part": part}
        values = np.float32(1).tobytes()
        stock.stubs[0].Push(pb.PushRequest(pieces=[piece], values=values, more=not part, **header))

    send(0)
    with pytest.raises(paramd.Error, match="a push of 'stock' is not yet whole"):
        client.alter("t", expire_after=5)
    send(1)
    client.alter("t", expire_after=5)
    assert client.pull("t", [0, 1]).tolist() == [[-1], [-1]]
    stock.stubs[0].Remove(pb.RemoveRequest(caller=stock.caller, name="t", generation=generation))
    assert client.list() == []


def test_a_kept_push_that_an_alteration_overtakes_is_not_dropped_in_silence(tmp_path):
    with LocalCluster(tmp_path, 1) as cluster:
        client = paramd.Client(cluster.address, timeout=2, log=len)
        client.create("w", [0.0], optimizer=paramd.SGD(lr=1))
        cluster.processes[0].terminate()
        cluster.processes[0].wait()
        with pytest.raises(paramd.Error, match="the push is kept"):
            client.push({"w": [1.0]})
        restart(cluster, [0], kill=False).alter("w", optimizer=paramd.SGD(lr=1, momentum=0.5))
        with pytest.raises(paramd.Error, match=r"has been altered.*this push was not sent"):
            client.push({"w": [2.0]})
        assert client.push_pull({"w": [2.0]})["w"] == -2
