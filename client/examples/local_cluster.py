"""Runs a cluster of paramd processes on loopback, for the demo, the tests and the benchmarks."""

import contextlib
import random
import socket
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self


def free_ports(count: int) -> list[int]:
    """Returns loopback ports that were free a moment ago.

    They are below those that Linux gives to outgoing connections, one of which could otherwise take
    a shard's port while the shard is down.
    """
    ports: list[int] = []
    for port in random.sample(range(10_000, 32_000), 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.append(port)
        if len(ports) == count:
            return ports
    raise RuntimeError("there are no free ports")


class LocalCluster:
    """Shards with their data and logs in `directory`. Leaving a `with` block kills them."""

    def __init__(self, directory: Path, shards: int, flags: Sequence[str] = ()) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.directory = directory
        self.flags = list(flags)
        self.addresses = [f"127.0.0.1:{port}" for port in free_ports(shards)]
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        try:
            for shard in range(len(self.addresses)):
                self.start(shard)
            self.wait()
        except BaseException as failure:
            self.__exit__(type(failure))
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()

    @property
    def address(self) -> str:
        return self.addresses[0]

    def data_dir(self, shard: int) -> Path:
        return self.directory / f"shard-{shard}"

    def log(self, shard: int) -> Path:
        return self.directory / f"shard-{shard}.log"

    def command(self, shard: int) -> list[str]:
        place = ["--listen", self.addresses[shard], "--peers", ",".join(self.addresses)]
        return ["paramd", *place, "--data-dir", str(self.data_dir(shard))]

    def start(self, shard: int, *flags: str) -> None:
        with self.log(shard).open("ab") as log:
            command = [*self.command(shard), *self.flags, *flags]
            self.processes[shard] = subprocess.Popen(command, stderr=log)

    def wait(self, seconds: float = 120) -> None:
        """Returns once every shard serves."""
        deadline = time.monotonic() + seconds
        command = ["paramctl", "--endpoint", self.address, "--timeout", "200ms", "status"]
        unreachable = 3
        while subprocess.run(command, capture_output=True, check=False).returncode == unreachable:
            if time.monotonic() > deadline or any(
                p.poll() is not None for p in self.processes.values()
            ):
                logs = "".join(self.log(shard).read_text() for shard in self.processes)
                raise RuntimeError(f"the cluster did not come up:\n{logs}")
            time.sleep(0.01)

    def ctl(self, *arguments: str | Path) -> str:
        """Runs paramctl, and returns what it prints."""
        command = ["paramctl", "--endpoint", self.address, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
