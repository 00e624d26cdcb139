"""Disks that hang, fill up or turn read-only hold up nothing for long, and show."""

import fcntl
import subprocess

import numpy as np
import pytest

import counting
import paramd
from counting import Trainers, counted
from faults import FaultyCluster, FaultyPool
from pool import eventually
from stock import paramctl


def status(cluster):
    return paramctl("--endpoint", cluster.address, "status")


def await_problem(cluster, number, kind, words):
    """It shows in the status and its exit code, in the metrics, and once in the log."""
    eventually(lambda: cluster.has_problem(number, kind), 30)
    shown = eventually(lambda: (found := status(cluster)).returncode == 10 and found.stdout)
    assert any(cluster.addresses[number] in line and words in line for line in shown.splitlines())
    assert cluster.log(number).read_text().count(words) == 1


def test_a_backup_directory_that_hangs_holds_up_neither_snapshots_nor_the_stop(tmp_path):
    backups = tmp_path / "backups"
    flags = [f"--backup-dir={backups}", "--snapshot-interval=200ms"]
    with FaultyCluster(tmp_path, 1, flags) as cluster:
        with Trainers(cluster.address) as trainers:
            cluster.faults[0].disk("hung", backups)
            for _ in range(3):
                step = trainers.pushes
                eventually(lambda: any(s.step > step for s in trainers.client.list_snapshots()), 30)  # noqa: B023
            await_problem(cluster, 0, "backup", "backups fail")
            trainers.client.save_snapshot("named")
            assert cluster.is_healthy(0)
        cluster.processes[0].terminate()
        assert cluster.processes[0].wait(30) == 0
        cluster.start(0)
        assert counting.count(trainers.client) == trainers.pushes
        cluster.mend_disk(0)
        eventually(lambda: list(backups.glob("default/named.*/manifest")))
        eventually(lambda: status(cluster).returncode == 0)


@pytest.mark.parametrize("fault", ["hung", "sync hangs", "read-only", "full"])
@pytest.mark.parametrize("role", ["primary", "standby"])
def test_a_process_whose_disk_fails_is_named_and_replaced(tmp_path, role, fault):
    pool = FaultyPool(tmp_path, 2, 5, ["--snapshot-interval=500ms"])
    with pool, Trainers(pool.address) as trainers:
        victim = pool.holder(0, role)
        pool.break_disk(victim, fault)
        await_problem(pool, victim, "disk", "the data directory does not work")
        assert not pool.is_healthy(victim)

        def is_replaced():
            seat = pool.seats()[0]
            holders = [seat[role]["address"] for role in ("primary", "standby") if role in seat]
            return seat["stage"] == "READY" and pool.addresses[victim] not in holders

        eventually(is_replaced)
        trainers.client.create("later", np.zeros(1))
        trainers.client.save_snapshot("meanwhile")
        # The shard's next primary needs a standby too, and gets none that is unfit.
        pool.kill(pool.holder(0))
        trainers.await_steps()
        assert "standby" not in pool.seats()[0]
        pool.mend_disk(victim)
        pool.wait()
        assert pool.holder(0, "standby") == victim and pool.is_healthy(victim)


def test_a_disk_that_hangs_during_a_save_lets_training_go_on(tmp_path):
    # The copy-on-write queue holds a fraction of the tensor, so writers come to wait for the disk.
    with FaultyCluster(
        tmp_path, 1, ["--max-memory=256MiB", "--snapshot-interval=300ms"]
    ) as cluster:
        client = paramd.Client(cluster.address, timeout=30)
        ones = np.ones(16 << 20, np.float32)
        client.create("w", shape=ones.shape, init=paramd.Constant(0), optimizer=paramd.SGD(lr=1))
        cluster.break_disk(0, "hung")
        pushes = 0
        while not cluster.has_problem(0, "snapshots"):
            client.push({"w": ones})
            pushes += 1
            assert pushes < 3000
        await_problem(cluster, 0, "disk", "the data directory does not work")
        assert (client.push_pull({"w": ones})["w"] == -pushes - 1).all()
        with pytest.raises(paramd.FailedPreconditionError, match="hangs"):
            client.save_snapshot("refused")
        cluster.mend_disk(0)
        eventually(lambda: status(cluster).returncode == 0)
        assert client.list_snapshots()[-1].step == pushes + 1


def test_a_disk_that_hangs_at_the_start_is_named(tmp_path):
    cluster = FaultyCluster(tmp_path, 1)
    command = cluster.command(0)
    cluster.break_disk(0, "hung")
    started = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert started.returncode == 1 and f"{cluster.data_dir(0)} hangs" in started.stderr


def test_credentials_on_a_disk_that_hangs_stay_as_they_were(tmp_path, monkeypatch):
    keys = tmp_path / "keys"
    subprocess.run(["paramctl", "credentials", keys], check=True, capture_output=True)
    monkeypatch.setenv("PARAMD_CREDENTIALS", str(keys / "operator"))
    with FaultyCluster(tmp_path, 2, [f"--credentials={keys}/shard"]) as cluster:
        client = counted(cluster, 1, timeout=20)
        cluster.faults[0].disk("hung", keys)
        eventually(lambda: "the credentials stay" in status(cluster).stdout, 20)
        client.save_snapshot("meanwhile")
        assert counting.push(client).max() == -2


def test_a_log_that_nobody_reads_holds_up_nothing(tmp_path):
    class Unread(FaultyCluster):
        def start(self, shard):
            self.processes[shard] = subprocess.Popen(self.command(shard), stderr=subprocess.PIPE)
            fcntl.fcntl(self.processes[shard].stderr, fcntl.F_SETPIPE_SZ, 4096)

    with Unread(tmp_path, 1) as cluster, cluster.processes[0].stderr:
        client = counted(cluster, 1, timeout=10)
        for _ in range(100):
            client.set_lr("w", 1)
        eventually(lambda: cluster.has_problem(0, "log"))
        cluster.processes[0].terminate()
        assert cluster.processes[0].wait(30) == 0
