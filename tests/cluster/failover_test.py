"""Standbys, on real daemons and a real etcd."""

import concurrent.futures
import shutil
import signal
import subprocess
import urllib.request

import grpc
import numpy as np
import pytest
from google.protobuf import text_format
from proto import paramd_pb2 as pb
from proto import peer_pb2, peer_pb2_grpc

import counting
import paramd
from counting import MODES, Trainers, counted
from faults import FaultyPool
from local_cluster import LocalCluster, free_ports
from pool import LocalPool, eventually
from stock import StockClient, connect

ONE_ROW = pb.PullRequest(pieces=[pb.Piece(name="t", ids=[0])])


@pytest.fixture
def pair(tmp_path):
    with LocalPool(tmp_path, shards=1, processes=2) as pool:
        yield pool


@pytest.mark.parametrize(
    ("mode", "transport"), [("async", "auto"), ("sync", "tcp"), ("async", "grpc")]
)
def test_training_goes_on_through_a_kill_a_pause_and_a_stop(tmp_path, mode, transport):
    with LocalPool(tmp_path, shards=2, processes=4) as pool:
        with Trainers(pool.address, MODES[mode], transport=transport) as trainers:
            faults = [(1, signal.SIGKILL), (0, signal.SIGSTOP), (0, signal.SIGTERM)]
            for takeovers, (shard, fault) in enumerate(faults, 1):
                victim, heir = pool.holder(shard), pool.holder(shard, "standby")
                pool.processes[victim].send_signal(fault)
                trainers.await_steps()
                if fault == signal.SIGSTOP:
                    pool.processes[victim].send_signal(signal.SIGCONT)
                else:
                    assert pool.processes[victim].wait() == (0 if fault == signal.SIGTERM else -9)
                    pool.start(victim)
                eventually(lambda: pool.takeovers() == takeovers)  # noqa: B023
                pool.wait()
                assert (pool.holder(shard), pool.holder(shard, "standby")) == (heir, victim)
            pool.digest()
        assert pool.status()["data_loss"] is None


def test_a_primary_that_was_replaced_answers_nothing(pair):
    old = pair.holder(0)
    stale = counted(pair, 1)
    reader = StockClient(pair.addresses[old])
    pair.processes[old].send_signal(signal.SIGSTOP)
    counting.push(paramd.Client(pair.addresses[1 - old], connect_timeout=30))
    pair.etcd.stop()
    pair.processes[old].send_signal(signal.SIGCONT)
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        reader.stubs[0].Pull(ONE_ROW)
    assert counting.count(stale) == 2
    assert counting.push(stale).max() == -3


@pytest.mark.parametrize("clock_step", [0, -3600])
def test_a_primary_that_hears_from_nobody_stops_answering_pulls(tmp_path, clock_step):
    """For all it knows, it has been replaced. No push is under way, so only its read lease tells."""
    with FaultyPool(tmp_path, shards=1, processes=2) as pair:
        primary = pair.holder(0)
        counted(pair, 1)
        reader = StockClient(pair.addresses[primary])
        pair.etcd.stop()
        pair.processes[1 - primary].send_signal(signal.SIGSTOP)
        pair.faults[primary].step_clock(clock_step)
        with pytest.raises(grpc.RpcError, match="waiting for its standby"):
            eventually(lambda: reader.stubs[0].Pull(ONE_ROW) is None, 20)


def test_a_standby_takes_over_although_its_clock_has_stepped_back(tmp_path):
    with FaultyPool(tmp_path, shards=1, processes=2) as pair:
        client = counted(pair, 1)
        primary = pair.holder(0)
        pair.kill(primary)
        pair.faults[1 - primary].step_clock(-3600)
        eventually(pair.takeovers, 30)
        assert counting.push(client).max() == -2


def test_a_reader_never_sees_a_version_that_a_failover_takes_back(pair):
    primary, standby = pair.holder(0), pair.holder(0, "standby")
    counted(pair, 1)
    stub = StockClient(pair.addresses[primary]).stubs[0]
    row = pb.Piece(name="t", ids=[0])
    pair.processes[standby].send_signal(signal.SIGSTOP)
    pair.etcd.stop()
    pushed = stub.Push.future(pb.PushRequest(pieces=[row], values=np.ones(2, "f").tobytes()))
    # For as long as the read lease lasts, a pull is answered only if it has come before the push.
    with pytest.raises(grpc.RpcError, match="waiting for its standby"):
        for _ in range(10_000):
            assert stub.Pull(pb.PullRequest(pieces=[row])).versions == [1]
    assert "may have been applied" in pushed.exception().details()


@pytest.mark.parametrize(
    "request_text",
    ["move { id: 1 step: CLOSE }", "move { id: 1 }", "back_up {}", "verify {}", "report {}"],
)
def test_a_leader_that_was_replaced_is_refused_every_step(pair, request_text):
    old_term = int(pair.seats()[0]["term"])
    pair.stop(pair.holder(0))
    pair.wait()
    cluster = int(pair.status()["pool"]["map"]["cluster"])
    request = text_format.Parse(request_text, peer_pb2.PeerRequest(cluster=cluster, term=old_term))
    with pytest.raises(grpc.RpcError, match="another process has become the leader"):
        peer_pb2_grpc.PeeringStub(connect(pair.addresses[pair.holder(0)])).Call(request)


def test_a_lost_standby_shows_and_is_replaced(tmp_path):
    with LocalPool(tmp_path, 1, 1, [f"--http=127.0.0.1:{(port := free_ports(1)[0])}"]) as pool:

        def metrics():
            with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as page:
                return page.read().decode()

        pool.flags = []
        with Trainers(pool.address) as trainers:
            standby = pool.add()
            pool.wait()
            assert "paramd_unprotected_shards 0\n" in metrics()
            assert pool.addresses[standby] in pool.ctl("status").splitlines()[1]
            pool.kill(standby)
            trainers.await_steps()
            assert pool.ctl("status").splitlines()[1].endswith("none")
            assert "paramd_unprotected_shards 1\n" in metrics()
            pool.add()
            pool.digest()
            # The trainers have heard of this process only from their shard.
            pool.kill(0)
            trainers.await_steps()
            trainers.client = paramd.Client(pool.address)


def test_training_goes_on_without_etcd_and_a_standby_takes_over_once_it_is_back(pair):
    with Trainers(pair.address) as trainers:
        pair.etcd.stop()
        eventually(lambda: pair.status()["pool"]["etcd_error"])
        trainers.await_steps()
        pair.ctl("snapshot", "save", "meanwhile")
        counted(pair, 0)
        pair.etcd.start()
        pair.wait()
        pair.kill(pair.holder(0))
        trainers.await_steps()


def test_a_primary_that_is_gone_for_good_can_be_replaced(tmp_path):
    with LocalPool(tmp_path, 1, 1, [f"--backup-dir={tmp_path}/backups"]) as pool:
        # Only the shards have the ledger, so one of two must be left.
        pool.add()
        pool.wait()
        client = counted(pool, 2)
        client.resize(2)
        client.save_snapshot("last")
        pool.kill(gone := pool.holder(1))
        pool.add(f"--replace={pool.addresses[gone]}")
        pool.wait()
        assert "went back to snapshot 'last'" in pool.status()["data_loss"]["description"]
        assert counting.count(paramd.Client(pool.address, log=len)) == 2


def test_a_lone_primary_that_crashes_and_comes_back_at_another_address_says_what_to_do(tmp_path):
    with LocalPool(tmp_path, 1, 1) as pool:
        counted(pool, 2).save_snapshot("last")
        pool.kill(0)
        old, pool.addresses = pool.address, [f"127.0.0.1:{free_ports(1)[0]}"]
        pool.start(0)
        eventually(lambda: f"--replace {old}" in pool.log(0).read_text())
        pool.stop(0)
        pool.start(0, f"--replace={old}")
        assert counting.count(paramd.Client(pool.address, log=len)) == 2


@pytest.mark.parametrize("order", ["at once", "primary first", "standby first", "after a kill"])
def test_a_whole_pool_stops_and_starts_with_nothing_lost(pair, order):
    client = counted(pair, 3)
    primary, standby = pair.holder(0), pair.holder(0, "standby")
    if order == "after a kill":
        pair.kill(primary)
    turns = {"standby first": [standby, primary], "after a kill": [standby]}
    with concurrent.futures.ThreadPoolExecutor(2 if order == "at once" else 1) as threads:
        list(threads.map(pair.stop, turns.get(order, [primary, standby])))
    for number in (primary, standby):
        pair.start(number)
    assert counting.push(client).max() == -4 and counting.count(client) == 4
    pair.digest()


def test_a_standby_follows_every_kind_of_change(tmp_path):
    random = np.random.default_rng(1)
    with LocalPool(tmp_path, 2, 4, ["--max-memory=108MiB"]) as pool:
        client = paramd.Client(pool.address, log=len)
        adam = {"optimizer": paramd.Adam(lr=0.1)}
        client.create("w", random.normal(size=600_000), **adam)
        client.create("gone", np.zeros(3), **adam)
        client.create_table("forgets", 3, admit_after=2, expire_after=4, **adam)
        client.create_table("full", 512, **adam)

        def step():
            ids = random.integers(3000, size=900)
            client.push(
                {"w": random.normal(size=600_000), "forgets": (ids, random.normal(size=(900, 3)))}
            )
            client.assign("forgets", np.ones((9, 3)), ids=ids[:9] + 1)

        step()
        client.save_snapshot("early")
        client.copy_snapshot("early", tmp_path / "copy")
        with pytest.raises(paramd.Error, match="--max-memory"):
            client.create("huge", shape=[1 << 26], init=paramd.Constant(0), **adam)
        changes = [
            lambda: client.set_lr("w", 0.5),
            lambda: client.remove("gone"),
            lambda: client.restore("early", shard=1),
            lambda: client.restore_from(tmp_path / "copy", prefix="w"),
        ]
        for change in changes:
            change()
            client.pull("w"), client.pull("forgets", [1])
            step()
            pool.digest()
        with pytest.raises(paramd.Error, match="new rows"):
            client.push({"full": (range(20_000), np.ones((20_000, 512)))})
        digest = pool.digest()
        assert all("without its standby" not in pool.log(n).read_text() for n in range(4))
        for number in [pool.holder(0), pool.holder(1)]:
            pool.kill(number)
        assert client.digest() == digest
        client.restore("early")
        assert client.describe("gone").step == 0


def test_a_standby_goes_on_another_machine_if_there_is_one(pair):
    elsewhere = pair.add("--machine=elsewhere")
    eventually(lambda: pair.holder(0, "standby") == elsewhere)
    pair.wait()
    (spare,) = pair.status()["pool"]["spares"]
    for address in (
        spare["address"],
        pair.addresses[elsewhere],
        f"127.0.0.1:1, {spare['address']}",
    ):
        assert paramd.Client(address).list() == []


def test_data_is_never_given_to_another_cluster(pair):
    counted(pair, 1)
    for number in (pair.holder(0, "standby"), primary := pair.holder(0)):
        pair.stop(number)
    alone = ["paramd", f"--data-dir={pair.data_dir(primary)}", f"--listen={pair.addresses[0]}"]
    assert (
        "of a cluster with --etcd" in subprocess.run(alone, capture_output=True, text=True).stderr
    )
    pair.etcd.stop()
    shutil.rmtree(pair.etcd.data_dir())
    pair.etcd.start()
    pair.start(primary)
    eventually(lambda: "no map of the cluster" in pair.log(primary).read_text())
    pair.add()
    eventually(lambda: paramd.Client(pair.addresses[-1], connect_timeout=30).list() == [])
    assert (pair.data_dir(primary) / "shutdown").exists()


def test_a_pool_and_its_etcd_under_mutual_tls(tmp_path, monkeypatch):
    keys = tmp_path / "keys"
    subprocess.run(["paramctl", "credentials", keys], check=True, capture_output=True)
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(keys / "operator"))
    files = {"cert-file": "tls.crt", "key-file": "tls.key", "trusted-ca-file": "ca.crt"}
    etcd = [
        "--client-cert-auth",
        *(f"--{flag}={keys}/shard/{name}" for flag, name in files.items()),
    ]
    flags = [f"--credentials={keys}/shard", "--mutual-tls", f"--etcd-credentials={keys}/shard"]
    with (
        LocalPool(tmp_path, 1, 3, flags, etcd_flags=etcd, etcd_scheme="https") as pool,
        Trainers(pool.address) as trainers,
    ):
        pool.stop(pool.holder(0))
        trainers.await_steps()
        with pytest.raises(paramd.Error, match="operator"):
            paramd.Client(pool.address, credentials=keys / "default-operator").resize(2)
        trainers.client.resize(2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--shards=2", "--shards requires --etcd"),
        ("--etcd=127.0.0.1:1 --peers=127.0.0.1:7400", "excludes"),
        ("--etcd=192.0.2.1:2379", "needs --etcd-credentials, or else --insecure"),
        ("--etcd=https://127.0.0.1:1", "needs --etcd-credentials"),
        ("--etcd=127.0.0.1:1 --listen=0.0.0.0:7400 --insecure", "--advertise"),
    ],
)
def test_mistaken_flags_are_named(tmp_path, flags, message):
    done = subprocess.run(["paramd", *flags.split()], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2 and message in done.stderr


def test_a_cluster_with_peers_says_how_else_to_resize(tmp_path):
    with LocalCluster(tmp_path, 1) as cluster, pytest.raises(paramd.Error, match="restore --from"):
        paramd.Client(cluster.address).resize(2)
