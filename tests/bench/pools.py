"""How long a takeover takes, and how long a resize holds pushes."""

import concurrent.futures
import json
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
sys.path += [str(HERE.parent / "support"), str(HERE.parent.parent / "client/examples")]

import numpy as np  # noqa: E402

import paramd  # noqa: E402
from counting import Trainers  # noqa: E402
from pool import LocalPool  # noqa: E402

FAULTS = {"SIGKILL": signal.SIGKILL, "SIGSTOP": signal.SIGSTOP, "SIGTERM": signal.SIGTERM}


def await_lease_end(pool, number):
    key = f"/paramd/processes/{pool.addresses[number]}"
    command = ["etcdctl", f"--endpoints={pool.etcd.endpoints}", "watch", key]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        watch.stdout.readline()
        ended = time.monotonic()
        watch.kill()
    return ended


def take_over(pool, trainers, shard, fault):
    """Returns the trainers' longest pause, and how much of that came after the lease's end."""
    victim = pool.holder(shard)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        ended = threads.submit(await_lease_end, pool, victim)
        time.sleep(0.3 + np.random.random() / 2)
        start = time.monotonic()
        pool.processes[victim].send_signal(fault)
        time.sleep(0.5)
        trainers.await_steps()
    resumed = max(next(t for t in times if t > ended.result()) for times in trainers.times)
    pause = trainers.longest_pause(start)
    pool.kill(victim)
    pool.start(victim)
    pool.wait()
    return pause, resumed - ended.result()


def take_over_without_leader(pool, trainers):
    """Returns the trainers' longest pause when etcd's leader is killed together with a primary."""
    victim, leader = pool.holder(0), pool.etcd.leader()
    time.sleep(np.random.random() / 2)
    start = time.monotonic()
    pool.etcd.stop(leader)
    pool.kill(victim)
    trainers.await_steps()
    pool.etcd.start(leader)
    pool.start(victim)
    pool.wait()
    return trainers.longest_pause(start)


def failover(directory):
    def spread(seconds):
        return f"{statistics.median(seconds):.3f} ({max(seconds):.3f})"

    yield "Takeovers: the median of 6 in seconds, and the worst"
    yield ["signal", "trainers pause", "of that, after the lease's end"]
    with LocalPool(directory, 2, 4) as pool, Trainers(pool.address) as trainers:
        for name, fault in FAULTS.items():
            runs = [take_over(pool, trainers, run % 2, fault) for run in range(6)]
            pauses, late = zip(*runs, strict=True)
            yield [name, spread(pauses), "" if name == "SIGTERM" else spread(late)]
    with (
        LocalPool(directory / "three", 2, 4, etcd_members=3) as pool,
        Trainers(pool.address) as trainers,
    ):
        pauses = [take_over_without_leader(pool, trainers) for _ in range(6)]
        yield ["SIGKILL, and etcd's leader too", spread(pauses), ""]


def fill(client):
    """Makes 1 GiB of dense state and 1 GiB of rows, and returns a step that updates 8 MiB of it."""
    ones = np.ones(1 << 20, np.float32)
    for index in range(86):
        client.create(f"w{index}", ones, optimizer=paramd.Adam())
    client.create_table("t", 32, optimizer=paramd.Adagrad())
    for first in range(0, 1 << 22, 1 << 15):
        client.assign("t", ones.reshape(-1, 32), ids=range(first, first + (1 << 15)))

    def step(number):
        ids = np.random.default_rng(number).integers(1 << 22, size=1 << 15)
        client.push({f"w{number % 86}": ones, "t": (ids, ones.reshape(-1, 32))})

    return step


def resize(directory):
    yield "Resizes with 2 GiB of state, under one trainer"
    yield ["pool", "shards", "seconds", "median push, ms", "worst push, ms"]
    for processes in (5, 10):
        with (
            LocalPool(directory / str(processes), 2, processes) as pool,
            concurrent.futures.ThreadPoolExecutor() as threads,
        ):
            client = paramd.Client(pool.address)
            step, steps = fill(client), 0
            for shards in (5, 1):
                start, times = time.monotonic(), []
                resized = threads.submit(pool.ctl, "resize", str(shards), "--yes")
                while not resized.done():
                    before = time.monotonic()
                    step(steps := steps + 1)
                    times.append(1e3 * (time.monotonic() - before))
                resized.result()
                seconds = time.monotonic() - start
                yield [
                    f"{processes} processes",
                    f"to {shards}",
                    seconds,
                    np.median(times),
                    max(times),
                ]
                pool.wait()
            digest = pool.digest()
        with LocalPool(directory / f"plain-{processes}", 1, 1) as plain:
            step = fill(paramd.Client(plain.address))
            for number in range(1, steps + 1):
                step(number)
            assert plain.digest() == digest, "the digest is not that of a run without a resize"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(
            json.dumps(list({"failover": failover, "resize": resize}[sys.argv[1]](Path(temporary))))
        )
