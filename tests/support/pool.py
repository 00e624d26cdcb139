"""A pool of paramd processes and a real etcd, on loopback unless told otherwise."""

import json
import subprocess
import time

from local_cluster import LocalCluster, free_ports


def eventually(condition, seconds=60):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the awaited condition stayed false"
        time.sleep(0.02)
    return found


class LocalPool(LocalCluster):
    """Processes are numbered as they were started. `launcher(n)` goes before process n's command."""

    def __init__(self, directory, shards, processes, flags=(), etcd_flags=(), scheme="http"):
        super().__init__(directory, processes, flags)
        self.shards = shards
        self.etcd_address, self.etcd_peer = (f"127.0.0.1:{port}" for port in free_ports(2))
        self.etcd_flags = etcd_flags
        self.scheme = scheme
        self.launcher = lambda _: []
        self.etcd = None

    def __enter__(self):
        self.start_etcd()
        return super().__enter__()

    def __exit__(self, *failure):
        super().__exit__()
        self.stop_etcd()
        if failure and failure[0]:
            print(*(self.log(number).read_text()[-6000:] for number in self.processes), sep="\n")

    @property
    def address(self):
        return ",".join(self.addresses)

    def start_etcd(self):
        clients, peers = f"{self.scheme}://{self.etcd_address}", f"http://{self.etcd_peer}"
        command = [
            "etcd",
            f"--data-dir={self.directory / 'etcd'}",
            f"--listen-client-urls={clients}",
            f"--advertise-client-urls={clients}",
            f"--listen-peer-urls={peers}",
            f"--initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        ]
        with (self.directory / "etcd.log").open("ab") as log:
            self.etcd = subprocess.Popen([*command, *self.etcd_flags], stderr=log)

    def stop_etcd(self):
        self.etcd.kill()
        self.etcd.wait()

    def command(self, number):
        place = [f"--listen={self.addresses[number]}", f"--data-dir={self.data_dir(number)}"]
        pool = [f"--etcd={self.scheme}://{self.etcd_address}", f"--shards={self.shards}"]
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
            if not status.get("serving") or "resize" in status["pool"]["map"]:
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
