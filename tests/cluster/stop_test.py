"""A process that is stopped never takes the only copy of a shard with it."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

import counting
import namespaces
import paramd
from counting import Trainers, counted
from faults import FaultyCluster, FaultyPool
from local_cluster import LocalCluster, free_ports
from pool import LocalPool, eventually
from stock import paramctl


def expect_whole(pool, client, pushes):
    pool.wait()
    assert counting.count(client) == pushes and pool.status()["data_loss"] is None


@pytest.mark.parametrize("returning", ["both", "primary first", "standby alone"])
def test_a_standby_that_may_have_the_only_copy_writes_it(tmp_path, returning):
    with LocalPool(tmp_path, shards=1, processes=2) as pool:
        client = counted(pool, 10)
        client.save_snapshot("ten")
        for _ in range(90):
            counting.push(client)
        primary, standby = pool.holder(0), pool.holder(0, "standby")
        pool.etcd.stop()
        pool.kill(primary)
        pool.stop(standby)
        pool.etcd.start()
        if returning != "standby alone":
            pool.start(primary)
        if returning == "primary first":
            eventually(
                lambda: (
                    pool.addresses[primary] in pool.etcd.ctl("get", "--prefix", "--keys-only", "/")
                )
            )
        pool.start(standby)
        expect_whole(pool, client, 100)


def test_a_stopped_primary_keeps_its_shard_at_another_address(tmp_path):
    with LocalPool(tmp_path, shards=2, processes=2) as pool:
        client = counted(pool, 5)
        moved = pool.holder(1)
        pool.stop(moved)
        # The other shard has no standby, and must not make this process one.
        pool.addresses[moved] = f"127.0.0.1:{free_ports(1)[0]}"
        pool.start(moved)
        expect_whole(pool, client, 5)


@pytest.mark.parametrize("fault", ["read-only", "full", "sync hangs"])
def test_a_standby_whose_disk_has_just_failed_is_not_handed_the_shard(tmp_path, fault):
    pool = FaultyPool(tmp_path, shards=1, processes=4)
    pool.disk_timeout = "60s"  # So that no probe finds the fault first.
    with pool:
        client = counted(pool, 101, timeout=30)
        primary, standby = pool.holder(0), pool.holder(0, "standby")
        pool.break_disk(standby, fault)
        pool.stop(primary)
        assert counting.count(client) == 101
        assert pool.holder(0) not in (primary, standby) and pool.takeovers() == 1


def test_without_a_spare_the_primary_writes_its_state_rather_than_hand_it_to_a_bad_disk(tmp_path):
    with FaultyPool(tmp_path, shards=1, processes=2) as pool:
        client = counted(pool, 7)
        primary, standby = pool.holder(0), pool.holder(0, "standby")
        pool.break_disk(standby, "read-only")
        pool.stop(primary)
        pool.kill(standby)
        pool.start(primary)
        expect_whole(pool, client, 7)


def test_a_standby_does_not_leave_the_only_copy_to_a_primary_whose_disk_has_just_failed(tmp_path):
    pool = FaultyPool(tmp_path, shards=1, processes=2)
    pool.disk_timeout = "60s"
    with pool:
        client = counted(pool, 7)
        primary, standby = pool.holder(0), pool.holder(0, "standby")
        pool.break_disk(primary, "read-only")
        pool.stop(standby)
        pool.kill(primary)
        pool.start(standby)
        expect_whole(pool, client, 7)


def test_the_only_copy_goes_to_a_spare_if_it_cannot_be_written(tmp_path):
    with FaultyPool(tmp_path, shards=1, processes=3) as pool, Trainers(pool.address) as trainers:
        primary, standby = pool.holder(0), pool.holder(0, "standby")
        pool.kill(primary)
        pool.break_disk(standby, "read-only")
        pool.stop(standby)
        trainers.await_steps()


@pytest.mark.parametrize("fault", ["read-only", "full", "hung"])
def test_a_stop_that_cannot_store_the_only_copy_fails_and_the_loss_is_told(tmp_path, fault):
    cluster = FaultyCluster(tmp_path, 1)
    cluster.disk_timeout = "1s"
    with cluster:
        client = counted(cluster, 1)
        client.save_snapshot("one")
        counting.push(client)
        cluster.break_disk(0, fault)
        cluster.processes[0].terminate()
        assert cluster.processes[0].wait(60) == 1
        assert "cannot save the state" in cluster.log(0).read_text()
        cluster.mend_disk(0)
        cluster.start(0)
        with pytest.raises(paramd.DataLossError, match="snapshot 'one'"):
            counting.count(client)


def test_a_stop_outlasts_a_disk_that_hangs_for_a_while(tmp_path):
    with FaultyCluster(tmp_path, 1) as cluster:
        client = counted(cluster, 3)
        cluster.break_disk(0, "hung")
        eventually(lambda: cluster.has_problem(0, "disk"))
        cluster.processes[0].terminate()
        eventually(lambda: "stopping" in cluster.log(0).read_text())
        cluster.mend_disk(0)
        assert cluster.processes[0].wait(60) == 0
        cluster.start(0)
        assert counting.count(client) == 3


def stop_twice_on_a_small_disk():
    disk = Path("disk")
    disk.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=100m", "none", disk], check=True)
    namespaces.ip("link set lo up")
    with FaultyCluster(disk, 1) as cluster:
        client = paramd.Client(cluster.address, timeout=30, log=len)
        zero = {"init": paramd.Constant(0), "optimizer": paramd.SGD(lr=1)}
        client.create("big", shape=[38 << 18], **zero)
        counting.create(client)
        client.remove("w")
        client.save_snapshot("first")
        for _ in range(2):
            client.push({"t": ([0], [[1, 1]])})
            assert paramctl("--endpoint", cluster.address, "status").returncode == 0
            cluster.processes[0].terminate()
            assert cluster.processes[0].wait() == 0
            cluster.start(0)
        assert (client.pull("t", [0]) == -2).all()

        client.create("more", shape=[30 << 18], **zero)
        eventually(lambda: cluster.has_problem(0, "stop_room"))
        status = paramctl("--endpoint", cluster.address, "status")
        assert status.returncode == 10 and "a stop would fail" in status.stdout
        client.remove("more")
        eventually(lambda: not cluster.has_problem(0, "stop_room"))
    print("done")


def test_the_last_stop_makes_room_for_the_next_and_a_disk_too_small_shows_beforehand(tmp_path):
    assert namespaces.run_isolated(__file__, tmp_path) == "done\n"


def test_a_hangup_that_is_ignored_stays_ignored(tmp_path):
    class UnderNohup(LocalCluster):
        def command(self, shard):
            return ["nohup", *super().command(shard)]

    with UnderNohup(tmp_path, 1) as cluster:
        client = counted(cluster, 1, timeout=5)
        cluster.processes[0].send_signal(signal.SIGHUP)
        client.save_snapshot("afterwards")
        assert counting.push(client).max() == -2


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGPWR"])
def test_the_signals_that_announce_an_end_are_a_clean_stop(tmp_path, name):
    class WithDefaults(LocalCluster):
        def command(self, shard):
            return ["env", "--default-signal", *super().command(shard)]

    with WithDefaults(tmp_path, 1) as cluster:
        client = counted(cluster, 1)
        cluster.processes[0].send_signal(signal.Signals[name])
        assert cluster.processes[0].wait() == 0
        cluster.start(0)
        assert counting.count(client) == 1


if __name__ == "__main__":
    sys.exit(stop_twice_on_a_small_disk())
