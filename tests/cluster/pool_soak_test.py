"""Faults, one at a time, in a pool whose processes each have a network namespace.

The test runs this file again inside namespaces of its own. The trainers and etcd are on the switch.
"""

import collections
import concurrent.futures
import itertools
import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest

import namespaces
from counting import MODES, Trainers
from pool import LocalPool

PROCESSES = 6


def inject(pool, fault, victim, seconds):
    if fault == "etcd":
        pool.etcd.stop()
        time.sleep(seconds)
        pool.etcd.start()
    elif fault == "partition":
        namespaces.unplug(victim)
        time.sleep(seconds)
        namespaces.plug(victim)
    elif fault == "pause":
        pool.processes[victim].send_signal(signal.SIGSTOP)
        time.sleep(seconds)
        pool.processes[victim].send_signal(signal.SIGCONT)
    else:
        pool.kill(victim) if fault == "kill" else pool.stop(victim)
        time.sleep(seconds)
        pool.start(victim)


def soak(mode, faults, seed):
    chance = random.Random(seed)
    pool = LocalPool(Path.cwd(), 2, PROCESSES, ["--insecure", "--snapshot-interval=2s"])
    pool.addresses = [f"{host}:7400" for host in namespaces.make_hosts(PROCESSES)]
    pool.etcd.addresses = [f"{namespaces.SWITCH}:2379"]
    pool.launcher = namespaces.on
    kinds = itertools.cycle(["kill", "partition", "pause", "etcd", "stop"])
    done = collections.Counter()
    with (
        pool,
        Trainers(pool.address, MODES[mode]) as trainers,
        concurrent.futures.ThreadPoolExecutor() as threads,
    ):
        operator = trainers.connect()
        for number, fault in zip(range(faults), kinds, strict=False):
            seats = pool.seats()
            role = chance.choice(["primary", "primary", "standby"])
            victim = pool.holder(chance.randrange(len(seats)), role)
            shards = chance.choice([count for count in (1, 2, 3) if count != len(seats)])
            during, work = chance.choice(
                [
                    ("nothing", lambda: None),
                    ("a save", lambda name=f"s{number}": operator.save_snapshot(name)),
                    ("a resize", lambda shards=shards: operator.resize(shards)),
                ]
            )
            print(f"{number}: {fault} of {role} {victim} during {during}", file=sys.stderr)
            working = threads.submit(work)
            time.sleep(chance.random() ** 2 * 0.3)
            inject(pool, fault, victim, chance.choice([0, 0.5, 2.2, 3.5]))
            working.result()
            pool.wait()
            trainers.await_steps()
            pool.digest()
            done.update([fault, f"during {during}"])
        assert pool.status()["data_loss"] is None
        for snapshot in operator.list_snapshots():
            if not snapshot.automatic:
                operator.verify_snapshot(snapshot.name)
        takeovers = pool.takeovers()
    print(f"{trainers.pushes} pushes, each applied once; {takeovers} takeovers; {dict(done)}")


@pytest.mark.parametrize("mode", MODES)
def test_no_fault_loses_or_doubles_a_push(tmp_path, mode):
    settings = (os.getenv("PARAMD_SOAK_FAULTS", "10"), os.getenv("PARAMD_SOAK_SEED", "1"))
    print(output := namespaces.run_isolated(__file__, tmp_path, mode, *settings))
    assert "each applied once" in output


if __name__ == "__main__":
    soak(sys.argv[1], int(sys.argv[2]), f"{sys.argv[1]} {sys.argv[3]}")
