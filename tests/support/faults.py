"""Faults of a daemon's disk, clock and name server, through the preloaded library of faults.c."""

import os
import struct
import urllib.request
from pathlib import Path

import grpc

from local_cluster import LocalCluster, free_ports
from pool import LocalPool
from stock import connect

DISK_FAULTS = [None, "hung", "sync hangs", "read-only", "full"]
SERVING = b"\x08\x01"


class Faults:
    """Of one process."""

    def __init__(self, path):
        self.path = path
        path.write_bytes(bytes(4096))

    def launcher(self):
        library = Path(os.environ["PARAMD_BUILD"]) / "tests/support/libfaults.so"
        return ["env", f"LD_PRELOAD={library}", f"FAULT_COMMANDS={self.path}"]

    def write(self, offset, data):
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    def step_clock(self, seconds):
        self.write(0, struct.pack("q", seconds))

    def disk(self, fault, directory=None):
        if directory:
            self.write(16, bytes(directory.resolve()) + b"\0")
        self.write(8, struct.pack("i", DISK_FAULTS.index(fault)))

    def hang_name_server(self):
        self.write(12, struct.pack("i", 1))


class WithFaults:
    """Gives each process of a cluster its `Faults`, a short timeout for its disk, and metrics."""

    disk_timeout = "2s"

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.faults, self.http = {}, {}

    def command(self, number):
        if number not in self.faults:
            self.faults[number] = Faults(self.directory / f"faults-{number}")
            self.http[number] = f"127.0.0.1:{free_ports(1)[0]}"
        settings = [f"PARAMD_DISK_TIMEOUT={self.disk_timeout}", f"PARAMD_HTTP={self.http[number]}"]
        return [*self.faults[number].launcher(), *settings, *super().command(number)]

    def break_disk(self, number, fault):
        self.faults[number].disk(fault, self.data_dir(number))

    def mend_disk(self, number):
        self.faults[number].disk(None)

    def metrics(self, number):
        with urllib.request.urlopen(f"http://{self.http[number]}/metrics", timeout=10) as page:
            return page.read().decode()

    def has_problem(self, number, kind):
        return f'paramd_problem{{kind="{kind}"}} 1\n' in self.metrics(number)

    def is_healthy(self, number):
        with connect(self.addresses[number]) as channel:
            check = channel.unary_unary("/grpc.health.v1.Health/Check")
            try:
                return check(b"", timeout=10) == SERVING
            except grpc.RpcError:
                return False


class FaultyCluster(WithFaults, LocalCluster):
    pass


class FaultyPool(WithFaults, LocalPool):
    pass
