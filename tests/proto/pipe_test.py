"""Pipes, spoken from docs/protocol.md alone: by a client that behaves, and by ones that do not."""

import ctypes
import fcntl
import mmap
import multiprocessing
import os
import socket
import struct
import time

import grpc
import numpy as np
import pytest
import torch
from proto import paramd_pb2 as pb
from proto import paramd_pb2_grpc

import paramd
from local_cluster import LocalCluster
from processes import usage

MAGIC = b"\x89pipe\x01\r\n"
SIZE = 1 << 16
INVALID_ARGUMENT = 3
# Not every build of Python has these.
MFD_ALLOW_SEALING, F_ADD_SEALS, F_SEAL_SHRINK = 2, 1033, 2


class Pipe:
    def __init__(self, address, local, ticket=None):
        with grpc.insecure_channel(address) as channel:
            self.offer = paramd_pb2_grpc.ParamdStub(channel).OpenPipe(pb.OpenPipeRequest())
        host, port = address.split(":")
        self.socket = socket.socket(socket.AF_UNIX if local else socket.AF_INET)
        self.socket.connect("\0" + self.offer.local_socket if local else (host, int(port)))
        self.socket.sendall(MAGIC + (ticket or self.offer.ticket))
        self.greeted = self.read(24) == MAGIC + self.offer.proof

    def read(self, size):
        return self.socket.recv(size, socket.MSG_WAITALL) if size else b""

    def ask(self, piece, *arguments, **options):
        self.send({"pieces": [piece]}, *arguments, **options)
        return self.answer()

    def send(self, push, size=4 * SIZE, values=b"", inputs=(), outputs=(), files=()):
        message = pb.ExchangeRequest(push=push).SerializeToString()
        frame = struct.pack("<IIIIHH", 0, len(message), size, 4 * SIZE, len(inputs), len(outputs))
        extents = b"".join(struct.pack("<IIQ", *extent) for extent in (*inputs, *outputs))
        socket.send_fds(
            self.socket, [frame + extents + message], files
        ) if files else self.socket.sendall(frame + extents + message)
        self.socket.sendall(values)

    def answer(self):
        """Returns the reply's code, and its values or the error's text."""
        code, message_bytes, value_bytes = struct.unpack("<III8x", self.read(20))
        text = self.read(message_bytes)
        return code, text.decode() if code else self.read(value_bytes)


def region(sealed=True):
    file = ctypes.CDLL(None).memfd_create(b"test", MFD_ALLOW_SEALING)
    os.ftruncate(file, 4 * SIZE)
    if sealed:
        fcntl.fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK)
    return file, np.frombuffer(mmap.mmap(file, 0), np.float32)


@pytest.fixture
def client(one_shard):
    with paramd.Client(one_shard.address) as client:
        client.create("w", np.zeros(SIZE, np.float32), optimizer=paramd.SGD(lr=1))
        yield client
        client.remove("w")


WHOLE = (0, 4 * SIZE, 0)


def test_a_push_and_its_reply_go_through_a_socket_or_shared_memory(one_shard, client):
    ones = np.ones(SIZE, np.float32)
    assert Pipe(one_shard.address, False).ask(
        {"name": "w", "reply": True}, values=ones.tobytes()
    ) == (0, (-ones).tobytes())
    file, shared = region()
    shared[:] = 2
    assert Pipe(one_shard.address, True).ask(
        {"name": "w", "reply": True}, inputs=[WHOLE], outputs=[WHOLE], files=[file]
    ) == (0, b"")
    assert (shared == -3).all()


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_halves_round_as_pytorchs_do(one_shard, client, name):
    values = torch.randn(SIZE, generator=torch.Generator().manual_seed(0)) * torch.logspace(
        -9, 3, SIZE
    )
    rounded = values.to(getattr(torch, name))
    with paramd.Client(one_shard.address, gradient_encoding=name, weight_encoding=name) as narrow:
        narrow.push({"w": values})
        assert np.array_equal(client.pull("w"), -rounded.float())
        client.assign("w", values)
        assert np.array_equal(narrow.pull("w"), rounded.float())
    for bad in (float("inf"), float("nan")):
        rounded[-1] = bad
        piece = {"name": "w", "encoding": name.upper()}
        code, text = Pipe(one_shard.address, False).ask(
            piece, 2 * SIZE, rounded.view(torch.uint8).numpy().tobytes()
        )
        assert code == INVALID_ARGUMENT and "must be finite" in text


def test_pushes_that_wait_in_a_round_leave_the_room_for_messages_to_those_that_it_lacks(tmp_path):
    # Together, the requests and the replies that they allow are three times the room that this limit gives them.
    trainers, ones = 48, np.ones(SIZE, np.float32)
    with LocalCluster(tmp_path, 1, ["--max-memory=128MiB"]) as cluster:
        mode = paramd.Sync(trainers, dead_seconds=60)
        paramd.Client(cluster.address).create("w", 0 * ones, optimizer=paramd.SGD(lr=1), mode=mode)
        pipes = [Pipe(cluster.address, True) for _ in range(trainers)]
        push = {"sequence": 1, "steps": [{"name": "w"}], "pieces": [{"name": "w"}]}
        for trainer, pipe in enumerate(pipes, 1):
            pipe.send(push | {"trainer": trainer}, values=ones.tobytes())
        assert {pipe.answer() for pipe in pipes} == {(0, b"")}
        assert (paramd.Client(cluster.address).pull("w") == -1).all()


def test_a_ticket_works_once(one_shard):
    first = Pipe(one_shard.address, True)
    assert first.greeted
    for ticket in (first.offer.ticket, bytes(16)):
        assert not Pipe(one_shard.address, True, ticket).greeted


def test_memory_that_could_vanish_and_extents_that_stray_are_refused(one_shard, client):
    for sealed, options, text in [
        (False, {"inputs": [WHOLE]}, "F_SEAL_SHRINK"),
        (True, {"inputs": [(0, 4 * SIZE, 4)]}, "outside"),
        (True, {"inputs": [(0, 4 * SIZE, 2**64 - 8)]}, "outside"),
        (True, {"inputs": [(1, 4 * SIZE, 0)]}, "outside"),
        (True, {"inputs": [(0, 8, 0)]}, "add up"),
        (True, {"inputs": [WHOLE], "outputs": [(0, 8, 0)]}, "does not fit"),
        (True, {"inputs": [WHOLE], "size": 2**31}, "at most"),
    ]:
        code, said = Pipe(one_shard.address, True).ask(
            {"name": "w", "reply": True}, files=[region(sealed)[0]], **options
        )
        assert code == INVALID_ARGUMENT and text in said
    assert client.describe("w").step == 0


def scribble(shared):
    while True:
        shared[-1] = np.nan
        shared[-1] = 1


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_client_that_scribbles_gets_nothing_past_the_check(one_shard, client):
    file, shared = region()
    shared[:] = 1
    scribbler = multiprocessing.get_context("fork").Process(target=scribble, args=(shared,))
    scribbler.start()
    codes = []
    try:
        while min(codes.count(0), codes.count(INVALID_ARGUMENT)) < 100:
            codes.append(
                Pipe(one_shard.address, True).ask({"name": "w"}, inputs=[WHOLE], files=[file])[0]
            )
    finally:
        scribbler.kill()
        scribbler.join()
    assert (client.pull("w") == -codes.count(0)).all()


def test_an_idle_daemon_sleeps_while_a_client_stays_connected(one_shard, client):
    client.push({"w": np.ones(SIZE, np.float32)})
    time.sleep(0.2)
    before = usage(one_shard.processes[0].pid), time.process_time()
    time.sleep(2)
    assert usage(one_shard.processes[0].pid).ticks - before[0].ticks <= 2
    assert time.process_time() - before[1] < 0.05
