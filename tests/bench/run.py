"""Measures paramd beside its peers, in one run, and prints ratios. Run it on an idle machine."""

import argparse
import collections
import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import tempfile
import unittest.mock
from pathlib import Path

HERE = Path(__file__).parent
sys.path += [
    str(HERE / "peers"),
    str(HERE.parent / "support"),
    str(HERE.parent.parent / "client/examples"),
]

import chart  # noqa: E402
import kernels  # noqa: E402
import state  # noqa: E402
import training  # noqa: E402
import workloads as w  # noqa: E402
from local_cluster import LocalCluster  # noqa: E402
from pool import LocalPool  # noqa: E402

# The workloads of python_steps.py that make a table of their own, and their shard counts.
IN_PYTHON = {"resnet": [1], "growth": [1], "width": [1, 3, 8], "verbs": [1]}


def parse(lines):
    results = (json.loads(line) for line in lines.splitlines() if line.startswith("{"))
    return {(result["mode"], result["workload"]): result for result in results}


def ours(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        function(*arguments)
    return parse(output.getvalue())


def peer(*arguments):
    print("running", *arguments, file=sys.stderr)
    result = subprocess.run(
        [HERE / "peers/run", *arguments], capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        sys.exit(f"{result.stderr}\nthe peer {arguments[0]} failed")
    return parse(result.stdout)


@contextlib.contextmanager
def daemon(shards=1, *more):
    flags = [*more, "--snapshot-interval=0", "--log-level=debug"]
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(Path(directory), shards, flags) as cluster,
    ):
        yield cluster


def table(title, header, rows):
    print(f"\n{title}\n")
    cells = [
        header,
        *([cell if isinstance(cell, str) else f"{cell:.4g}" for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip(),
            flush=True,
        )


def versus(theirs, our_ms):
    return f"{theirs:.4g} ({theirs / our_ms:.2f}x)"


def best_of(rounds, *contenders):
    """Runs the contenders in turn, again and again, and keeps each one's lowest medians."""
    best = [{} for _ in contenders]
    for _ in range(rounds):
        for lowest, contender in zip(best, contenders, strict=True):
            for key, result in contender().items():
                lowest[key] = min(lowest.get(key, result), result, key=lambda r: r["median_ms"])
    return best


def median(results):
    (result,) = results.values()
    return result["median_ms"]


def in_python(cluster, *arguments):
    """In a process of its own, which has PyTorch, and no second copy of the C++ client."""
    command = [
        os.environ["ORACLE_PYTHON"],
        HERE / "python_steps.py",
        cluster.address,
        cluster.processes[0].pid,
        *arguments,
    ]
    return subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def contenders(workload, transport, *variants):
    """paramd from C++, from Python, and from C++ with each of `variants`."""

    def on_daemon(run):
        def contender():
            with daemon() as cluster:
                return run(cluster)

        return contender

    def native(**options):
        return on_daemon(
            lambda c: ours(
                lambda: training.run_paramd(c, workload, **{"transport": transport} | options)
            )
        )

    python = on_daemon(lambda c: parse(in_python(c, workload, transport)))
    return [native(), python, *(native(**variant) for variant in variants)]


def row_of(workload, results, python, rival):
    (result,) = results.values()
    ms = result["median_ms"]
    return [workload, ms, f"{result['p99_ms'] / ms:.2f}", median(python), versus(median(rival), ms)]


def bench_tcp(workload, rounds, times):
    halved = [{"encoding": "bfloat16"}] if workload == "dense_large" else []
    results, python, grpc, *narrow, tensorflow, torch, floor = best_of(
        rounds,
        *contenders(workload, "tcp", {"transport": "grpc"}, *halved),
        lambda: peer("tensorflow_ps", workload),
        lambda: peer("torch_rpc", "tcp", workload),
        lambda: ours(training.run_floor, workload),
    )
    bars = {"paramd": results, "PyTorch RPC": torch, "TensorFlow": tensorflow, "floor": floor}
    times["Over TCP"][workload] = {name: median(bar) for name, bar in bars.items()}
    return [
        *row_of(workload, results, python, tensorflow),
        versus(median(torch), median(results)),
        median(floor),
        median(grpc),
        f"{median(narrow[0]):.4g} ({median(tensorflow) / median(narrow[0]):.2f}x)"
        if narrow
        else "",
    ]


def bench_one_host(workload, rounds, times):
    buffers = [{"shared": True}] if workload in w.DENSE else []
    results, python, *shared, torch = best_of(
        rounds,
        *contenders(workload, "auto", *buffers),
        lambda: peer("torch_rpc", "local", workload),
    )
    bars = times["On one host"][workload] = {
        "paramd": median(results),
        "PyTorch RPC": median(torch),
    }
    if workload in w.DENSE:
        bars["floor"] = training.update_alone(workload)
    return [
        *row_of(workload, results, python, torch),
        bars.get("floor", ""),
        f"{median(shared[0]):.4g} ({median(torch) / median(shared[0]):.2f}x)" if shared else "",
    ]


def bench_tls(workload, rounds):
    with tempfile.TemporaryDirectory() as keys:
        subprocess.run(["paramctl", "credentials", keys], check=True, capture_output=True)

        def contender(transport, secure):
            flags = [f"--credentials={keys}/shard", "--mutual-tls"] if secure else []
            with (
                unittest.mock.patch.dict(
                    os.environ, {"PARAMD_CREDENTIALS": f"{keys}/operator"} if secure else {}
                ),
                daemon(1, *flags) as cluster,
            ):
                return ours(training.run_paramd, cluster, workload, transport)

        ways = [("tcp", False), ("grpc", False), ("tcp", True), ("auto", True)]
        bare, grpc, tls, shared = map(
            median, best_of(rounds, *(functools.partial(contender, *way) for way in ways))
        )
    return [workload, bare, grpc, tls, f"{tls / bare:.1f}x", shared]


def bench_standby(workload, rounds):
    def contender(processes):
        with tempfile.TemporaryDirectory() as directory:
            flags = ["--snapshot-interval=0"]
            with LocalPool(Path(directory), 1, 1, flags) if processes else daemon() as cluster:
                for _ in range(processes - 1):
                    cluster.add()
                cluster.wait()
                return ours(training.run_paramd, cluster, workload, "tcp")

    ways = (functools.partial(contender, processes) for processes in range(3))
    fixed, alone, paired = map(median, best_of(rounds, *ways))
    return [workload, fixed, alone, paired, f"{paired / alone:.1f}x"]


def bench_trainers(mode, shape, rounds):
    def rate(trainers):
        with daemon() as cluster:
            return training.gradients_per_second(cluster, mode, shape, trainers)

    runs = [[rate(trainers) for trainers in (1, 4, 16)] for _ in range(rounds)]
    rates = [max(column) for column in zip(*runs, strict=True)]
    cells = (f"{rate:,.0f}" for rate in rates)
    return [mode, "{} x {:,}".format(*shape), *cells, f"{rates[-1] / max(rates):.0%}"]


def bench_kernels(workload, rounds):
    parts = best_of(
        rounds,
        lambda: ours(kernels.run, workload),
        lambda: peer("torch_kernels", "op", workload),
        lambda: peer("torch_kernels", "optim", workload),
    )
    results = {key: result["median_ms"] * 1e3 for part in parts for key, result in part.items()}
    for _, name in parts[1]:
        kernel, c_api, updater = (results[mode, name] for mode in ("kernel", "C API", "updater"))
        yield [
            name,
            f"{kernel:.5g}",
            f"{results['op', name] / kernel:.2f}x",
            f"{results['optim', name] / c_api:.2f}x",
            f"{results['optim', name] / updater:.2f}x",
            f"{c_api / results['paddle kernel+read', name]:.2f}",
            f"{updater / results['kernel+read', name]:.2f}",
        ]


def bench_table_memory():
    for optimizer, arrays in (("sgd", 1), ("adagrad", 2), ("adam", 3)):
        with daemon() as cluster:
            yield [
                optimizer,
                *(f"{x:.3f}x" for x in state.table_memory(cluster, optimizer, arrays)),
            ]


def bench_snapshots(sizes):
    load = peer("checkpoints", "tensorflow", "snapshot")["tensorflow", "snapshot/restore_warm"][
        "median_ms"
    ]
    print(
        f"\ntf.train.Checkpoint restores 1 GiB in {load:.0f} ms, which is scaled for other sizes."
    )
    for gib in sizes:
        for kind in ("dense", "table"):
            with daemon() as cluster:
                figures = state.snapshot(cluster, kind, gib * state.GIB)
            yield [
                f"{kind}, {gib} GiB",
                f"{figures['save']:.0f} ({figures['save'] / figures['write']:.2f} of a plain write)",
                f"{figures['restore']:.0f} ({load * gib / figures['restore']:.2f}x TensorFlow)",
                *(
                    figures[key]
                    for key in ("hold", "step", "step_during", "worst_step", "extra_mib")
                ),
            ]


def main():
    everything = [
        *w.SERVER_WORKLOADS,
        "tls",
        "trainers",
        "standby",
        "failover",
        "resize",
        *IN_PYTHON,
        *w.KERNELS,
        "table_memory",
        "snapshot",
    ]
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"any of {', '.join(everything)} [all]"
    )
    parser.add_argument(
        "--gib", type=int, nargs="+", default=[1, 8], help="the snapshots' sizes [1 8]"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of which the best counts [3]")
    parser.add_argument("--only", choices=["host", "tcp"], help="one of the two transports [both]")
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", help="draw the server workloads as SVG"
    )
    arguments = parser.parse_args()
    chosen = arguments.workloads or everything
    if unknown := set(chosen) - set(everything):
        parser.error(f"there is no workload {unknown.pop()}")

    served = [workload for workload in chosen if workload in w.SERVER_WORKLOADS]
    times = collections.defaultdict(dict)
    first = ["workload", "paramd", "p99 / median", "from Python"]
    if served and arguments.only != "tcp":
        rows = [bench_one_host(workload, arguments.rounds, times) for workload in served]
        table(
            "On one host: ms per step, and how many times as fast paramd is",
            [*first, "PyTorch RPC", "the update alone", "in shared buffers"],
            rows,
        )
    if served and arguments.only != "host":
        rows = [bench_tcp(workload, arguments.rounds, times) for workload in served]
        table(
            "Over TCP: the same",
            [*first, "TensorFlow", "PyTorch RPC", "raw sockets", "by gRPC", "in bfloat16"],
            rows,
        )
    if arguments.chart:
        arguments.chart.write_text(chart.draw(times))
    if "tls" in chosen:
        header = [
            "workload",
            "bare TCP",
            "gRPC",
            "mutual TLS",
            "over bare TCP",
            "on one host, with TLS",
        ]
        table(
            "The cost of TLS, in ms per step",
            header,
            [bench_tls(workload, arguments.rounds) for workload in w.SERVER_WORKLOADS],
        )
    if "trainers" in chosen:
        table(
            "Gradients per second",
            ["mode", "tensors", "1 trainer", "4", "16", "16, of the best"],
            [
                bench_trainers(mode, shape, arguments.rounds)
                for mode in ("async", "sync")
                for shape in (*w.DENSE.values(), (64, 4096))
            ],
        )
    # That environment has etcd.
    os.environ["PATH"] += os.pathsep + str(Path(os.environ["ORACLE_PYTHON"]).parent)
    if "standby" in chosen:
        table(
            "The cost of a standby over TCP, in ms per step",
            ["workload", "with --peers", "with --etcd", "and a standby", "over none"],
            [bench_standby(workload, arguments.rounds) for workload in w.SERVER_WORKLOADS],
        )
    for workload in (workload for workload in ("failover", "resize") if workload in chosen):
        command = [os.environ["ORACLE_PYTHON"], HERE / "pools.py", workload]
        title, header, *rows = json.loads(subprocess.check_output(command))
        table(title, header, rows)
    for workload in (workload for workload in IN_PYTHON if workload in chosen):
        for shards in IN_PYTHON[workload]:
            with daemon(shards) as cluster:
                title, header, *rows = json.loads(in_python(cluster, workload, "auto"))
            table(f"{title}, on {shards} shard{'s' * (shards > 1)}", header, rows)
    if rows := [
        row
        for workload in chosen
        if workload in w.KERNELS
        for row in bench_kernels(workload, arguments.rounds)
    ]:
        header = [
            "workload",
            "kernel us",
            "vs PyTorch's kernel",
            "C API vs torch.optim",
            "updater vs torch.optim",
        ]
        table(
            "In process: times faster, then time over kernel + one read",
            [*header, "C API", "updater"],
            rows,
        )
    if "table_memory" in chosen:
        table(
            "Memory at dim 16, over weights and state alone",
            ["optimizer", "the table, at worst", "the process, at 20 million rows"],
            list(bench_table_memory()),
        )
    if "snapshot" in chosen:
        header = [
            "state",
            "save",
            "restore",
            "cut's hold",
            "step",
            "during a save",
            "worst",
            "extra MiB",
        ]
        table("Snapshots, in ms", header, list(bench_snapshots(arguments.gib)))


if __name__ == "__main__":
    main()
