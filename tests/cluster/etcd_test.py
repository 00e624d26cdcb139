"""A pool goes on, and says what is wrong, when etcd is sick rather than down."""

import contextlib
import shutil
import signal
import socket
import socketserver
import threading
import urllib.error
import urllib.request

import pytest

import counting
from counting import Trainers, counted
from faults import FaultyPool
from pool import LocalPool, eventually
from stock import paramctl


def registered(pool):
    keys = pool.etcd.ctl("get", "--prefix", "--keys-only", "/paramd/processes/")
    return {key.rpartition("/")[2] for key in keys.split()}


def test_an_etcd_past_its_quota_shows_before_a_death_and_the_takeover_follows_its_repair(tmp_path):
    with FaultyPool(tmp_path, 1, 2, etcd_flags=["--quota-backend-bytes=2000000"]) as pool:
        client = counted(pool, 3)
        primary, standby = pool.holder(0), pool.holder(0, "standby")
        with pytest.raises(urllib.error.HTTPError):
            for _ in range(1000):
                pool.etcd.call("kv/put", {"key": b"filler", "value": bytes(200_000)})
        eventually(lambda: "paramd_etcd_up 0\n" in pool.metrics(standby), 20)
        status = paramctl("--endpoint", pool.address, "status")
        assert status.returncode == 10 and "database space exceeded" in status.stdout
        pool.kill(primary)
        eventually(lambda: registered(pool) == {pool.addresses[standby]})
        assert pool.log(standby).read_text().count("database space exceeded") == 1

        revision = pool.etcd.call("kv/deleterange", {"key": b"filler"})["header"]["revision"]
        pool.etcd.ctl("compact", "--physical", revision)
        pool.etcd.ctl("defrag")
        pool.etcd.ctl("alarm", "disarm")
        assert counting.push(client).max() == -4
        pool.wait()


def test_a_primary_that_waits_for_etcd_to_drop_its_standby_says_so(tmp_path):
    with FaultyPool(tmp_path, 1, 2) as pool, Trainers(pool.address) as trainers:
        primary = pool.holder(0)
        pool.etcd.refuse_writes()
        pool.kill(1 - primary)
        eventually(lambda: pool.has_problem(primary, "standby"), 20)
        pool.etcd.refuse_writes(False)
        trainers.await_steps()
        assert pool.log(primary).read_text().count("pushes wait for the standby") == 1


def restore_etcd(pool, snapshot):
    pool.etcd.stop()
    shutil.rmtree(pool.etcd.data_dir())
    pool.etcd.ctl("snapshot", "restore", snapshot, *pool.etcd.identity())
    pool.etcd.start()


def test_a_pool_goes_on_after_etcd_is_restored_to_a_lower_revision(tmp_path):
    with LocalPool(tmp_path, 1, 2) as pool:
        client = counted(pool, 3, timeout=30)
        pool.etcd.ctl("snapshot", "save", tmp_path / "etcd.db")
        for _ in range(100):
            pool.etcd.call("kv/put", {"key": b"/paramd/other", "value": b"x"})
        restore_etcd(pool, tmp_path / "etcd.db")
        pool.wait()
        pool.kill(pool.holder(0))
        assert counting.push(client).max() == -4


def test_an_etcd_that_is_restored_to_an_older_map_shows(tmp_path):
    with FaultyPool(tmp_path, 1, 1) as pool:
        pool.etcd.ctl("snapshot", "save", tmp_path / "etcd.db")
        pool.add()
        pool.wait()
        restore_etcd(pool, tmp_path / "etcd.db")
        eventually(lambda: "older map" in pool.status()["pool"]["etcd_error"], 20)


@pytest.mark.parametrize("mishap", ["deleted", "put late under another lease"])
def test_a_process_whose_key_has_gone_registers_again(tmp_path, mishap):
    with LocalPool(tmp_path, 1, 2) as pool:
        key = f"/paramd/processes/{pool.addresses[0]}".encode()
        if mishap == "deleted":
            pool.etcd.call("kv/deleterange", {"key": key})
        else:
            lease = pool.etcd.call("lease/grant", {"TTL": 60})["ID"]
            pool.etcd.call("kv/put", {"key": key, "ignore_value": True, "lease": lease})
            pool.etcd.call("lease/revoke", {"ID": lease})
        eventually(lambda: registered(pool) == set(pool.addresses), 20)
        assert pool.takeovers() == 0


@contextlib.contextmanager
def balancer(targets):
    """A TCP proxy that gives each new connection to the first of `targets`, as that list is then."""

    def copy(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            host, port = targets[0].split(":")
            with contextlib.suppress(OSError), socket.create_connection((host, port)) as member:
                threading.Thread(target=copy, args=(member, self.request), daemon=True).start()
                copy(self.request, member)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


class BehindOneAddress(FaultyPool):
    front = None

    def command(self, number):
        return [
            f"--etcd={self.front}" if word.startswith("--etcd=") else word
            for word in super().command(number)
        ]


def test_one_address_in_front_of_three_members_of_which_the_one_in_use_falls_silent(tmp_path):
    pool = BehindOneAddress(tmp_path, 1, 2, etcd_members=3)
    targets = list(pool.etcd.addresses)
    with balancer(targets) as pool.front, pool:
        client = counted(pool, 3, timeout=25)
        primary = pool.holder(0)
        pool.etcd.processes[0].send_signal(signal.SIGSTOP)
        del targets[0]
        pool.kill(primary)
        assert counting.push(client).max() == -4


def test_one_name_for_three_members_of_which_the_first_falls_silent(tmp_path):
    pool = BehindOneAddress(tmp_path, 1, 2, ["--insecure"], etcd_members=3)
    port = pool.etcd.addresses[0].split(":")[1]
    hosts = ["127.0.0.2", "127.0.0.3", "127.0.0.4"]
    pool.etcd.addresses = [f"{host}:{port}" for host in hosts]
    pool.front = f"{'_'.join(hosts)}.test:{port}"
    with pool:
        client = counted(pool, 3, timeout=25)
        primary = pool.holder(0)
        pool.etcd.processes[0].send_signal(signal.SIGSTOP)
        pool.kill(primary)
        assert counting.push(client).max() == -4


def test_a_standby_takes_over_when_the_leader_of_etcd_dies_with_its_primary(tmp_path):
    with LocalPool(tmp_path, 1, 2, etcd_members=3) as pool, Trainers(pool.address) as trainers:
        primary = pool.holder(0)
        pool.etcd.stop(pool.etcd.leader())
        pool.kill(primary)
        trainers.await_steps()


def test_a_change_of_the_map_has_only_its_maker_read_everything(tmp_path):
    def listings():
        with urllib.request.urlopen(f"http://{pool.etcd.addresses[0]}/metrics") as page:
            lines = page.read().decode().splitlines()
        (line,) = (
            line
            for line in lines
            if line.startswith("grpc_server_started_total") and '"Range"' in line
        )
        return float(line.split()[-1])

    with LocalPool(tmp_path, 1, 12) as pool:
        before = listings()
        pool.stop(pool.holder(0))
        pool.wait()
        # The map changes four times, and one process leaves. Eleven would each read all five.
        assert listings() - before < 20
