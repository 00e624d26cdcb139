"""The workloads that go through the Python package: python_steps.py ADDRESS PID WORKLOAD TRANSPORT."""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import paramd

sys.path.append(str(Path(__file__).parent / "peers"))

import workloads as w

ADAGRAD = paramd.Adagrad(lr=w.ADAGRAD_LR, initial_accumulator_value=w.ADAGRAD_INITIAL)


def dense_step(client, workload):
    out = {f"w{i}": w.aligned(row) for i, row in enumerate(w.weights(*w.DENSE[workload]))}
    client.create_all(
        paramd.Parameter(name, values, optimizer=paramd.Adam()) for name, values in out.items()
    )
    weights, prepared, named = list(out.values()), None, None

    def step(gradients):
        nonlocal prepared, named
        if gradients is not prepared:
            prepared, named = gradients, dict(zip(out, gradients, strict=True))
        client.push_pull(named, out=out)
        return weights

    return step


def sparse_step(client):
    client.create_table("table", w.DIM, optimizer=ADAGRAD)
    client.assign("table", w.weights(w.ROWS, w.DIM), ids=np.arange(w.ROWS))
    rows = w.aligned(np.zeros((w.BATCH, w.DIM), np.float32))

    def step(ids, gradients):
        client.pull("table", ids, out=rows)
        client.push({"table": (ids, gradients)})
        return rows

    return step


def milliseconds(step):
    return float(np.median(w.measure(step, w.SECONDS / 6))) * 1e3


def resnet_50():
    """Its 161 parameters and 159 buffers, as layers that are never called."""
    from torch import nn

    def unit(inputs, outputs, size):
        return [nn.Conv2d(inputs, outputs, size, bias=False), nn.BatchNorm2d(outputs)]

    layers, inputs = unit(3, 64, 7), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        layers += unit(inputs, 4 * width, 1)
        for _ in range(blocks):
            layers += unit(inputs, width, 1) + unit(width, width, 3) + unit(width, 4 * width, 1)
            inputs = 4 * width
    return nn.Sequential(*layers, nn.Linear(inputs, 1000))


def resnet(client):
    import torch

    yield "Optimizer.step() with the shapes of ResNet-50, in ms"
    yield ["optimizer", "paramd.torch", "torch.optim", "torch.optim, fused"]
    for name, arguments in (("SGD", {"momentum": 0.9}), ("Adam", {})):
        model = resnet_50()
        for parameter in model.parameters():
            parameter.grad = torch.from_numpy(w.gradient(*parameter.shape))
        local = [
            getattr(torch.optim, name)(model.parameters(), fused=fused, **arguments)
            for fused in (None, True)
        ]
        times = [milliseconds(optimizer.step) for optimizer in local]
        ours = paramd.torch.Optimizer(
            client, model, getattr(paramd, name)(**arguments), prefix=name
        )

        def step(model=model, ours=ours):
            torch._foreach_add_(list(model.buffers()), 1)  # As a forward pass would change them.
            ours.step()

        yield [name, milliseconds(step), *times]


def growth(client):
    yield "A table that grows from empty to 20 million rows, in ms a step"
    yield ["dim", "median", "p99", "p99 / median", "worst"]
    client.create_table("table", 16, optimizer=ADAGRAD)
    rows, gradients = np.zeros((w.BATCH, 16), np.float32), w.gradient(w.BATCH, 16)
    times = []
    for first in range(0, 20_000_000, w.BATCH):
        ids = np.arange(first, first + w.BATCH)
        times.append(
            1e3
            * w.timed(
                lambda ids=ids: (
                    client.pull("table", ids, out=rows),
                    client.push({"table": (ids, gradients)}),
                )
            )
        )
    median, p99 = np.percentile(times, [50, 99])
    yield ["16", median, p99, p99 / median, max(times)]


def width(client):
    yield "Other shapes, from Python"
    yield ["shape", "ms a step", "ns for each 4 bytes"]
    for count, size, dtype in [
        (1, 4_000_037, "f4"),
        (1, 2_000_003, "f8"),
        (977, 1021, "f4"),
        (10_000, 7, "f4"),
        (5, 200_003, "f4"),
    ]:
        out = {f"{count} {size} {i}": np.ones(size, dtype) for i in range(count)}
        client.create_all(
            paramd.Parameter(name, values, optimizer=paramd.Adam()) for name, values in out.items()
        )
        gradients = {name: w.gradient(size).astype(dtype) for name in out}
        ms = milliseconds(lambda gradients=gradients, out=out: client.push_pull(gradients, out=out))
        yield [
            f"{count} x {size} {np.dtype(dtype)}",
            ms,
            ms * 4e6 / (count * size * np.dtype(dtype).itemsize),
        ]
    random = np.random.default_rng(3)
    for dim, stored in [
        (1, 2_000_000),
        (7, 2_000_000),
        (128, 500_000),
        (32, 2_000_000),
        (32, 20_000_000),
        (32, 0),
    ]:
        client.create_table("table", dim, optimizer=ADAGRAD)
        for first in range(0, stored, 500_000):
            client.assign(
                "table", np.ones((500_000, dim), np.float32), ids=np.arange(first, first + 500_000)
            )
        rows, gradients = np.zeros((w.BATCH, dim), np.float32), w.gradient(w.BATCH, dim)
        batches = itertools.cycle(random.integers(stored or 2**62, size=(400, w.BATCH)))

        def step(batches=batches, rows=rows, gradients=gradients):
            client.pull("table", ids := next(batches), out=rows)
            client.push({"table": (ids, gradients)})

        ms = milliseconds(step)
        yield [
            f"dim {dim}, " + (f"uniform ids of {stored:,}" if stored else "new ids"),
            ms,
            ms * 1e6 / rows.size,
        ]
        client.remove("table")


def verbs(client):
    import grpc

    yield "paramctl on 1 GiB, half dense and half table, and a stock gRPC client"
    yield ["call", "ms"]
    client.create("w", shape=[1 << 27], init=paramd.Gaussian(), optimizer=paramd.SGD())
    client.create_table("table", 32, optimizer=paramd.SGD())
    client.assign("table", np.ones((1 << 22, 32), np.float32), ids=np.arange(1 << 22))
    with tempfile.TemporaryDirectory() as directory:
        for verb in (
            "digest",
            "snapshot save one",
            "snapshot verify one",
            "snapshot copy one --to copy",
            "snapshot restore --from copy",
            "export weights",
            "import weights",
        ):
            command = ["paramctl", "--endpoint", sys.argv[1], "--yes", *verb.split()]
            yield [
                verb,
                1e3
                * w.timed(
                    lambda c=command: subprocess.run(
                        c, cwd=directory, check=True, capture_output=True
                    )
                ),
            ]
    pull = grpc.insecure_channel(sys.argv[1]).unary_unary("/paramd.v1.Paramd/Pull")
    client.create("s", np.ones(1024, np.float32))
    for name, size in (("s", "4 KiB"), ("w", "1 MiB")):
        request = b"\x12\x03\x0a\x01" + name.encode()  # pieces { name }
        yield [f"a unary pull of {size}", milliseconds(lambda request=request: pull(request))]


def main(address, pid, workload, transport):
    with paramd.Client(address, transport=transport) as client:
        if workload == "sparse":
            w.run_sparse("paramd", transport, sparse_step(client), int(pid))
        elif workload in w.DENSE:
            w.run_dense("paramd", transport, workload, dense_step(client, workload), int(pid))
        else:
            print(json.dumps(list(globals()[workload](client))))


if __name__ == "__main__":
    main(*sys.argv[1:])
