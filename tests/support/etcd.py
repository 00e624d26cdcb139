"""A real etcd of one member or several."""

import base64
import json
import subprocess
import urllib.request

from local_cluster import free_ports


class Etcd:
    def __init__(self, directory, members=1, flags=(), scheme="http"):
        self.directory, self.flags, self.scheme = directory, flags, scheme
        ports = free_ports(2 * members)
        self.addresses = [f"127.0.0.1:{port}" for port in ports[:members]]
        self.peers = [f"http://127.0.0.1:{port}" for port in ports[members:]]
        self.processes = {}

    @property
    def endpoints(self):
        return ",".join(f"{self.scheme}://{address}" for address in self.addresses)

    def data_dir(self, member=0):
        return self.directory / f"etcd-{member}"

    def identity(self, member=0):
        """The flags that `etcd` and `etcdctl snapshot restore` share."""
        cluster = ",".join(f"m{number}={peer}" for number, peer in enumerate(self.peers))
        return [
            f"--name=m{member}",
            f"--data-dir={self.data_dir(member)}",
            f"--initial-advertise-peer-urls={self.peers[member]}",
            f"--initial-cluster={cluster}",
        ]

    def start(self, *members):
        for member in members or range(len(self.addresses)):
            clients = f"{self.scheme}://{self.addresses[member]}"
            places = [
                f"--listen-client-urls={clients}",
                f"--advertise-client-urls={clients}",
                f"--listen-peer-urls={self.peers[member]}",
            ]
            with (self.directory / f"etcd-{member}.log").open("ab") as log:
                command = ["etcd", *self.identity(member), *places, *self.flags]
                self.processes[member] = subprocess.Popen(command, stderr=log)

    def stop(self, *members):
        for member in members or self.processes:
            self.processes[member].kill()
            self.processes[member].wait()

    def ctl(self, *arguments):
        command = ["etcdctl", f"--endpoints={self.endpoints}", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def call(self, method, request=None, member=0):
        """Through etcd's JSON gateway, which takes bytes as base64."""
        body = json.dumps(request or {}, default=lambda data: base64.b64encode(data).decode())
        url = f"http://{self.addresses[member]}/v3/{method}"
        with urllib.request.urlopen(url, body.encode(), timeout=30) as answer:
            return json.load(answer)

    def leader(self):
        """The number of the member that leads, or None."""
        for member in self.processes:
            status = self.call("maintenance/status", member=member)
            if status.get("leader") == status["header"]["member_id"]:
                return member
        return None

    def refuse_writes(self, refuses=True):
        """Raises or clears the alarm that etcd raises when it is past its quota."""
        member = self.call("maintenance/status")["header"]["member_id"]
        action = "ACTIVATE" if refuses else "DEACTIVATE"
        self.call("maintenance/alarm", {"action": action, "memberID": member, "alarm": "NOSPACE"})
