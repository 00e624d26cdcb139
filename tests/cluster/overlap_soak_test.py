"""Two or three faults at once, on a pool with an etcd of three members."""

import collections
import concurrent.futures
import os
import random
import signal
import time

from faults import DISK_FAULTS, FaultyPool
from pool import eventually
from telling import JOBS, Training

SHARDS, PROCESSES = 2, 7
ETCD_FAULTS = ["etcd loses its leader", "etcd refuses writes"]
KINDS = ["kill", "kill", "stop", "stop", "stop", "pause", *DISK_FAULTS[1:], *ETCD_FAULTS]


def choose(chance, seats):
    """Returns faults and their victims, in an order that leaves each shard a copy.

    Only a kill takes a copy away for certain. Any other fault can make one process the last of its
    shard, so kills come first, and one for each shard at most.
    """
    # Faults on the two processes of one shard are the ones that interact.
    focus = chance.choice(seats)
    faults = []
    count = chance.choice([2, 3])
    while len(faults) < count:
        kind = chance.choice(KINDS)
        victim = chance.choice(focus if chance.random() < 0.8 else range(PROCESSES))
        partners = next((seat for seat in seats if victim in seat), [victim])
        group = "disk" if kind in DISK_FAULTS else "etcd" if kind in ETCD_FAULTS else "signal"
        clashes = any(
            (group == other_group and (group == "etcd" or victim == other))
            or (kind == other_kind == "kill" and other in partners)
            for other_kind, other, other_group in faults
        )
        if not clashes:
            faults.append((kind, victim, group))
    return sorted((fault[:2] for fault in faults), key=lambda fault: fault[0] != "kill")


def inject(pool, kind, victim):
    """Returns what ends the fault."""
    process = pool.processes[victim]
    if kind == "etcd loses its leader":
        (leader,) = eventually(lambda: (found := pool.etcd.leader()) is not None and [found])
        pool.etcd.stop(leader)
        return lambda: pool.etcd.start(leader)
    if kind == "etcd refuses writes":
        pool.etcd.refuse_writes()
        return lambda: pool.etcd.refuse_writes(False)
    if kind in DISK_FAULTS:
        pool.break_disk(victim, kind)
        return lambda: pool.mend_disk(victim)
    process.send_signal(
        {"kill": signal.SIGKILL, "stop": signal.SIGTERM, "pause": signal.SIGSTOP}[kind]
    )
    return lambda: process.send_signal(signal.SIGCONT)


def suffer(pool, chance, faults):
    remedies = []
    for kind, victim in faults:
        remedies.append(inject(pool, kind, victim))
        time.sleep(chance.choice([0, 0, 0.05, 0.5, 1.5]))
    time.sleep(chance.choice([0.2, 1, 3, 4.5]))
    for remedy in chance.sample(remedies, len(remedies)):
        remedy()
    bad_disks = {victim for kind, victim in faults if kind in DISK_FAULTS}
    for kind, victim in chance.sample(faults, len(faults)):
        if kind in ("kill", "stop"):
            code = pool.processes[victim].wait(60)
            assert code == (-signal.SIGKILL if kind == "kill" else 0) or (
                code == 1 and victim in bad_disks
            )
            pool.start(victim)


def test_overlapping_faults_lose_and_double_nothing(tmp_path):
    wanted, seed = int(os.getenv("PARAMD_SOAK_FAULTS", "20")), os.getenv("PARAMD_SOAK_SEED", "1")
    chance = random.Random(seed)
    done = collections.Counter()
    flags = ["--snapshot-interval=1s", f"--backup-dir={tmp_path}/backups"]
    with FaultyPool(tmp_path, SHARDS, PROCESSES, flags, etcd_members=3) as pool:
        with Training(pool.address) as training, concurrent.futures.ThreadPoolExecutor() as threads:
            operator = training.connect("async")
            while done.total() < wanted:
                training.await_steps()
                pool.wait()
                seats = [
                    [pool.holder(shard, role) for role in ("primary", "standby")]
                    for shard in range(SHARDS)
                ]
                faults = choose(chance, seats)
                print(time.strftime("%T"), f"seed {seed}, seats {seats}: {faults}", flush=True)
                hashing = threads.submit(operator.digest)
                suffer(pool, chance, faults)
                hashing.result()
                pool.wait()
                assert all(process.poll() is None for process in pool.processes.values())
                done.update(kind for kind, _ in faults)
            training.await_steps()
        for job in JOBS:
            assert '"standbys":2' in pool.ctl("--job", job, "--json", "digest")
        training.expect_unbroken(tmp_path)
        print(
            f"{done.total()} faults, {pool.takeovers()} takeovers, steps {training.limits}: {dict(done)}"
        )
