"""The server workloads on paramd, and the same bytes over a bare socket."""

import multiprocessing
import select
import socket

import numpy as np

import workloads as w
from native import Bench

ADAGRAD = f"adagrad {{ lr: {w.ADAGRAD_LR} initial_accumulator_value: {w.ADAGRAD_INITIAL} }}"
ECHO_BYTES = 256 << 10


def run_paramd(cluster, workload, transport="auto", encoding=None, shared=False):
    pid = cluster.processes[0].pid
    with Bench(cluster.address, transport, encoding) as bench:
        if workload == "sparse":
            w.run_sparse("paramd", transport, sparse_step(bench), pid)
        else:
            step = dense_step(bench, workload, shared)
            w.run_dense("paramd", transport, workload, step, pid, w.TOLERANCES[encoding])


def create_dense(bench, count, size, mode=""):
    weights = [w.aligned(row) for row in w.weights(count, size)]
    for i, values in enumerate(weights):
        bench.create(f"name: 'w{i}' shape: {size} optimizer {{ adam {{}} }} {mode}", values, size)
    return weights


def dense_step(bench, workload, shared):
    count, size = w.DENSE[workload]
    weights = create_dense(bench, count, size)
    prepared = None

    def step(gradients):
        nonlocal prepared, weights
        if gradients is not prepared and shared:
            weights = np.ctypeslib.as_array(
                bench.prepare_shared(count, size, gradients), (count, size)
            )
        elif gradients is not prepared:
            bench.prepare_dense(count, size, gradients, weights)
        prepared = gradients
        bench.step()
        return weights

    return step


def update_alone(workload):
    """The milliseconds of Adam's kernel on as many weights, in this process and on one thread."""
    size = int(np.prod(w.DENSE[workload]))
    weights, gradient = w.aligned(w.weights(size)), w.aligned(w.gradient(size))
    with Bench() as bench:
        bench.prepare_kernel("adam {}", size, weights, gradient, False)
        return float(np.median(w.measure(bench.step))) * 1e3


def gradients_per_second(cluster, mode, shape, trainers):
    """`shape` is the count and size of a gradient's tensors, which are pushed and pulled."""
    with Bench(cluster.address) as bench:
        create_dense(bench, *shape, f"mode {{ kind: {mode.upper()} }}")
        return bench.crowd(cluster.address, trainers, *shape, int(w.SECONDS * 1000))


def sparse_step(bench):
    bench.create(f"name: 'table' dim: {w.DIM} optimizer {{ {ADAGRAD} }}", 0, 0)
    ids, values = np.arange(w.ROWS), w.weights(w.ROWS, w.DIM)
    bench.assign_rows(ids, w.ROWS, w.DIM, values)
    rows = w.aligned(np.zeros((w.BATCH, w.DIM), np.float32))

    def step(ids, gradients):
        bench.pull_then_push(ids, w.BATCH, w.DIM, rows, gradients)
        return rows

    return step


def echo(port):
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        buffer = memoryview(bytearray(ECHO_BYTES))
        while size := connection.recv_into(buffer):
            connection.sendall(buffer[:size])


def round_trip(connection, out, back):
    sent = received = 0
    while received < len(back):
        may_send = sent < len(out) and sent - received <= 2 * ECHO_BYTES
        if may_send and (sent == 0 or select.select([], [connection], [], 0)[1]):
            sent += connection.send(out[sent : sent + ECHO_BYTES], socket.MSG_DONTWAIT)
        else:
            received += connection.recv_into(back[received:])


def run_floor(workload):
    """Sends a step's gradients and gets as many bytes back, with no framing and no update."""
    if workload == "sparse":
        size = len(np.unique(w.id_batches()[0])) * w.DIM * 4
    else:
        size = int(np.prod(w.DENSE[workload])) * 4
    out, back = (w.aligned(np.ones(size, np.uint8)).data for _ in range(2))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("spawn").Process(
            target=echo, args=(listener.getsockname()[1],)
        )
        server.start()
        with listener.accept()[0] as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            w.report(
                "sockets",
                "tcp",
                workload,
                w.measure_placed(lambda: round_trip(connection, out, back), server.pid),
            )
        server.join()
