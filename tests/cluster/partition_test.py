"""Three shards and two trainers, each in a network namespace, over mutual TLS through a partition.

The test runs this file again inside namespaces of its own, so nothing reaches the machine's network.
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import namespaces
import paramd

HOSTS = [f"10.0.0.{number}" for number in range(1, 6)]
PEERS = ",".join(f"{host}:7400" for host in HOSTS[:3])
SIZE, IDS = 800_000, range(100)


def create(client):
    mode = paramd.Sync(2, reduction="sum", dead_seconds=60)
    zero = {"init": paramd.Constant(0), "optimizer": paramd.SGD(lr=1)}
    client.create_all(
        [paramd.Parameter("w", shape=[SIZE], mode=mode, **zero), paramd.Table("t", 1, **zero)]
    )


def train():
    pushes = 0
    with paramd.Client(f"{HOSTS[0]}:7400", credentials="keys/default-trainer") as client:
        create(client)
        while not Path("stop").exists():
            client.push({"w": np.ones(SIZE, np.float32), "t": (IDS, np.ones((len(IDS), 1)))})
            pushes += 1
    print(pushes)


def direct(stack):
    def start(index, *command, **options):
        process = stack.enter_context(
            subprocess.Popen([*namespaces.on(index), *command], **options)
        )
        stack.callback(process.kill)
        return process

    assert namespaces.make_hosts(len(HOSTS)) == HOSTS
    subprocess.run(["paramctl", "credentials", "keys", "--hosts", ",".join(HOSTS[:3])], check=True)
    for index in range(3):
        start(
            index,
            "paramd",
            "--listen=0.0.0.0:7400",
            f"--advertise={HOSTS[index]}:7400",
            f"--peers={PEERS}",
            f"--data-dir=shard-{index}",
            "--credentials=keys/shard",
            "--mutual-tls",
            "--snapshot-interval=1s",
        )
    trainers = [
        start(index, sys.executable, __file__, "train", stdout=subprocess.PIPE) for index in (3, 4)
    ]
    client = paramd.Client(f"{HOSTS[1]}:7400", credentials="keys/operator")
    create(client)

    def await_steps():
        step = client.describe("w").step
        while client.describe("w").step < step + 5:
            assert all(trainer.poll() is None for trainer in trainers)
            time.sleep(0.05)

    # The longest outlasts TCP's patience, so connections break and pushes are sent again.
    for cut, seconds in (([0, 3], 3), ([4], 2), ([1], 35)):
        await_steps()
        namespaces.unplug(*cut)
        time.sleep(seconds)
        namespaces.plug(*cut)
    await_steps()
    Path("stop").touch()
    pushes = sum(int(trainer.communicate()[0]) for trainer in trainers)
    assert (client.pull("w") == -pushes).all() and (client.pull("t", IDS) == -pushes).all()
    print(f"{pushes} pushes, each applied once")


def test_nothing_is_lost_or_doubled_through_a_partition(tmp_path):
    assert "each applied once" in namespaces.run_isolated(__file__, tmp_path, "direct")


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        train() if sys.argv[1] == "train" else direct(stack)
