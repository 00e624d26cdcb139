"""The gradient of a trainer that dies during a push counts on all shards with its record, or on none."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from proto import paramd_pb2 as pb

import paramd
from stock import StockClient

IDS = list(range(64))
ONES = np.ones((len(IDS), 1), np.float32)


def send(stock, shards, part, more):
    """Part 0 has the data and the record. Returns the calls, of which a last part waits for the round."""
    info = stock.describe("t")
    calls = []
    for shard, piece, where in stock.pieces(info, IDS):
        request = pb.PushRequest(
            caller=stock.caller,
            trainer=stock.trainer,
            sequence=stock.sequence,
            part=part,
            more=more,
        )
        if part == 0:
            request.MergeFrom(
                pb.PushRequest(
                    rank=1,
                    pieces=[piece],
                    values=(3 * ONES).ravel()[where].tobytes(),
                    steps=[pb.Step(name="t", record=str(stock.sequence).encode())],
                )
            )
        if shard in shards:
            calls.append(stock.stubs[shard].Push.future(request))
    return calls


@pytest.mark.parametrize(
    ("with_data", "ended", "counts"),
    [
        ([0], [], False),
        ([2], [], False),
        ([0, 1, 2], [], False),
        ([0, 1, 2], [0], True),
        ([0, 1, 2], [2], True),
    ],
)
def test_a_sealed_round_has_all_of_a_gradient_or_none(cluster, with_data, ended, counts):
    stock, mode = StockClient(cluster.address), paramd.Sync(trainers=2, dead_seconds=2)
    with paramd.Client(cluster.address, rank=0) as survivor:
        survivor.create_table(
            "t", 1, optimizer=paramd.SGD(lr=1), init=paramd.Constant(0), mode=mode
        )
        stock.sequence = 1
        first = send(stock, [0, 1, 2], part=0, more=False)
        survivor.push({"t": (IDS, ONES)})
        assert all(call.result() for call in first)

        stock.sequence = 2
        second = survivor.push_async({"t": (IDS, ONES)})
        assert all(call.result() for call in send(stock, with_data, part=0, more=True))
        waiting = send(stock, ended, part=1, more=False)
        second.result()
        assert all(call.result() for call in waiting)
        assert set(survivor.pull("t", IDS).ravel()) == {-4 if counts else -3}
    assert paramd.Client(cluster.address, rank=1).record("t") == (b"2" if counts else b"1")


PUSHES_TWICE = """
import sys, numpy as np, paramd
client = paramd.Client(sys.argv[1], rank=1)
for record in (b"1", b"2"):
    client.push({"w": np.full(30_000_000, 3, np.float32)}, record=record)
    print(flush=True)
    input()
"""


def test_the_client_ends_a_push_on_no_shard_before_all_have_its_data(cluster):
    gradient = np.ones(30_000_000, np.float32)
    command = [sys.executable, "-c", PUSHES_TWICE, cluster.address]
    with paramd.Client(cluster.address, rank=0) as survivor:
        survivor.create("w", 0 * gradient, optimizer=paramd.SGD(lr=1), mode=paramd.Sync(trainers=2))
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        ) as dying:
            survivor.push({"w": gradient})
            dying.stdout.readline()
            second = survivor.push_async({"w": gradient})
            time.sleep(0.5)
            cluster.processes[2].send_signal(signal.SIGSTOP)
            dying.stdin.write(b"\n")
            time.sleep(1)
            dying.kill()
        cluster.processes[2].send_signal(signal.SIGCONT)
        second.result()
        assert np.unique(survivor.pull("w")).tolist() == [-3]
    assert paramd.Client(cluster.address, rank=1).record("w") == b"1"
