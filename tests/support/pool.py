"""A pool of paramd processes and a real etcd, on loopback unless told otherwise."""

import json
import subprocess
import time

from etcd import Etcd
from local_cluster import LocalCluster, free_ports


def eventually(condition, seconds=60):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the awaited condition stayed false"
        time.sleep(0.02)
    return found


class LocalPool(LocalCluster):
    """Processes are numbered as they were started. `launcher(n)` goes before process n's command.

    Options such as `etcd_members=3` go to `Etcd`.
    """

    def __init__(self, directory, shards, processes, flags=(), **etcd):
        super().__init__(directory, processes, flags)
        self.shards = shards
        self.etcd = Etcd(directory, **{name.removeprefix("etcd_"): etcd[name] for name in etcd})
        self.launcher = lambda _: []

    def __enter__(self):
        self.etcd.start()
        return super().__enter__()

    def __exit__(self, *failure):
        super().__exit__()
        self.etcd.stop()
        if failure and failure[0]:
            for number in self.processes:
                print(f"--- process {number}", self.log(number).read_text()[-6000:], sep="\n")

    @property
    def address(self):
        return ",".join(self.addresses)

    def command(self, number):
        place = [f"--listen={self.addresses[number]}", f"--data-dir={self.data_dir(number)}"]
        pool = [f"--etcd={self.etcd.endpoints}", f"--shards={self.shards}"]
        return [*self.launcher(number), "paramd", *place, *pool]

    def add(self, *flags):
        self.addresses.append(f"127.0.0.1:{free_ports(1)[0]}")
        self.start(len(self.addresses) - 1, *flags)
        return len(self.addresses) - 1

    def kill(self, number):
        self.processes[number].kill()
        self.processes[number].wait()

    def stop(self, number):
        self.processes[number].terminate()
        assert self.processes[number].wait() == 0

    def status(self):
        """What `paramctl --json status` prints, or nothing."""
        command = ["paramctl", "--endpoint", self.address, "--timeout=2s", "--json", "status"]
        return json.loads(subprocess.run(command, capture_output=True, check=False).stdout or "{}")

    def seats(self):
        return eventually(self.status)["pool"]["map"]["seats"]

    def holder(self, shard, role="primary"):
        return self.addresses.index(self.seats()[shard][role]["address"])

    def takeovers(self):
        return int(eventually(self.status)["pool"]["map"]["promotions"])

    def wait(self, seconds=60):
        """Returns once every shard serves, and every process that runs is of as much use as it can be."""

        def is_calm():
            status = self.status()
            if not status.get("serving") or status.get("problems"):
                return False
            if "resize" in status["pool"]["map"]:
                return False
            seats, spares = status["pool"]["map"]["seats"], status["pool"]["spares"]
            standbys = [seat["standby"] for seat in seats if seat["stage"] == "READY"]
            used = [*(seat["primary"] for seat in seats), *standbys]
            running = {self.addresses[n] for n, p in self.processes.items() if p.poll() is None}
            return (not spares or len(standbys) == len(seats)) and running == {
                process["address"] for process in used + spares
            }

        eventually(is_calm, seconds)

    def digest(self):
        """The job's digest, once it has been checked against that of every standby."""
        self.wait()
        found = json.loads(self.ctl("--json", "digest"))
        assert found["standbys"] == sum("standby" in seat for seat in self.seats())
        return found["digest"]
