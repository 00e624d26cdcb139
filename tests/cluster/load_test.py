"""Memory, threads and descriptors under many trainers. PARAMD_SOAK_SECONDS makes the soak longer."""

import concurrent.futures
import json
import os
import random
import socket
import subprocess
import sys
import time

import grpc
import numpy as np
import pytest

import paramd
from local_cluster import LocalCluster
from pool import eventually
from processes import usage

SERVING = b"\x08\x01"
# Under this limit the allocator keeps little freed memory, which would hide a slow leak.
ONE_ARENA = "--max-memory=128MiB"


def is_healthy(address):
    with grpc.insecure_channel(address) as channel:
        return channel.unary_unary("/grpc.health.v1.Health/Check")(b"", timeout=30) == SERVING


def in_threads(count, work):
    pool = concurrent.futures.ThreadPoolExecutor(count)
    return [pool.submit(work, index) for index in range(count)]


@pytest.mark.parametrize("transport", ["auto", "tcp", "grpc"])
def test_64_fast_pushers_against_a_slow_shard_take_bounded_memory(tmp_path, transport):
    ones = np.ones(4 << 20, np.float32)
    with LocalCluster(tmp_path, 1, ["--max-memory=256MiB"]) as cluster:
        pid = cluster.processes[0].pid
        os.setpriority(os.PRIO_PROCESS, pid, 10)
        other = paramd.Client(cluster.address, job="other")
        other.create("w", np.zeros(1, np.float32), optimizer=paramd.SGD(lr=1))

        def push(_):
            with paramd.Client(cluster.address, transport=transport, log=len) as client:
                client.create(
                    "w", shape=ones.shape, init=paramd.Constant(0), optimizer=paramd.SGD(lr=1)
                )
                for _ in range(4):
                    client.push({"w": ones})

        pushers, peak, steps = in_threads(64, push), 0, 0
        while not all(pusher.done() for pusher in pushers):
            assert is_healthy(cluster.address)
            other.push({"w": [1]})
            steps += 1
            peak = max(peak, usage(pid).mebibytes)
        assert [pusher.result() for pusher in pushers] == [None] * 64
        assert (paramd.Client(cluster.address).pull("w") == -256).all() and other.pull(
            "w"
        ) == -steps
        # The pushers have 1 GiB ready at any time.
        assert peak <= 256


def test_10_000_short_lived_clients_leave_nothing_behind(tmp_path):
    with LocalCluster(tmp_path, 1, ["--max-connections=256", ONE_ARENA]) as cluster:
        with paramd.Client(cluster.address) as client:
            client.create("w", np.zeros(1, np.float32), optimizer=paramd.SGD(lr=1))

        def visit(_):
            for _ in range(500):
                with paramd.Client(cluster.address) as client:
                    client.push({"w": [1]})

        samples = []
        for _ in range(5):
            for visitor in in_threads(4, visit):
                visitor.result()
            assert is_healthy(cluster.address)
            samples.append(usage(cluster.processes[0].pid))
        # That is under 700 bytes for each of the last 6,000 clients.
        expect_flat(samples[1:2], samples[-1:], mebibytes=4)
        assert paramd.Client(cluster.address).pull("w") == -10_000


def test_connections_past_the_limit_are_closed_and_the_others_go_on(tmp_path):
    with LocalCluster(tmp_path, 1, ["--max-connections=32"]) as cluster:
        client = paramd.Client(cluster.address)
        client.create("w", np.zeros(1, np.float32), optimizer=paramd.SGD(lr=1))
        host, port = cluster.address.split(":")
        crowd = [socket.create_connection((host, int(port))) for _ in range(200)]
        assert crowd[-1].recv(1) == b""
        assert usage(cluster.processes[0].pid).descriptors <= 32 + 40
        assert client.push_pull({"w": [1]})["w"] == -1
        client.save_snapshot("crowded")
        for connection in crowd:
            connection.close()
        assert paramd.Client(cluster.address).pull("w") == -1


def expect_flat(early, late, mebibytes):
    for field, slack in (("mebibytes", mebibytes), ("threads", 12), ("descriptors", 16)):
        before, after = (
            np.median([getattr(sample, field) for sample in part]) for part in (early, late)
        )
        print(f"{field}: {before:.0f}, then {after:.0f}")
        assert after <= before + slack, field


VISITOR = """
import os, random, sys, time, numpy as np, paramd
table = paramd.Table("t", 16, optimizer=paramd.Adagrad(), admit_after=2, expire_after=50)
dense = paramd.Parameter("w", np.zeros(300_000, "f"), optimizer=paramd.Adam(), mode=paramd.Sync(dead_seconds=0.5))
while True:
    with paramd.Client(sys.argv[1], transport=random.choice(["auto", "tcp", "grpc"]), log=len) as client:
        client.create_all([table, dense])
        for _ in range(random.randrange(20)):
            ids = np.random.randint(50_000, size=2000) + int(time.time()) * 1000
            client.push_pull({"w": np.ones(300_000, "f"), "t": (ids, np.ones((2000, 16), "f"))})
            time.sleep(0.02)
"""


def test_a_soak_with_trainers_coming_and_going_stays_flat(tmp_path):
    flags = ["--snapshot-interval=3s", "--max-connections=64", ONE_ARENA]
    with LocalCluster(tmp_path, 2, flags) as cluster:
        command = [sys.executable, "-c", VISITOR, cluster.address]
        trainers = [subprocess.Popen(command) for _ in range(3)]
        samples = []
        try:
            for _ in range(int(os.environ.get("PARAMD_SOAK_SECONDS", "30")) // 2):
                time.sleep(2)
                samples.append([usage(process.pid) for process in cluster.processes.values()])
                assert all(trainer.poll() is None for trainer in trainers)
                killed = trainers.pop(random.randrange(3))
                trainers.append(subprocess.Popen(command))
                killed.kill()
                killed.wait()
        finally:
            for trainer in trainers:
                trainer.kill()
                trainer.wait()
        third = len(samples) // 3
        for shard in zip(*samples, strict=True):
            expect_flat(shard[third : 2 * third], shard[-third:], mebibytes=6)
        client = paramd.Client(cluster.address)
        assert client.describe("w").step > len(samples)
        # By the shards' own count, only what they remember of 64 trainers is still charged.
        cluster.ctl("rm", "--all", "--yes")

        def charged():
            return [
                shard["memory_bytes"]
                for shard in json.loads(cluster.ctl("--json", "status"))["shards"]
            ]

        eventually(lambda: max(charged()) <= 128 << 10)
