"""How a client finds a shard and connects to it."""

import socket
import subprocess

from faults import Faults
from local_cluster import free_ports


def status(faults, endpoint, timeout="20s"):
    command = [*faults.launcher(), "paramctl", "--endpoint", endpoint, "--timeout", timeout, "ls"]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_a_name_whose_first_address_is_silent_is_reached_at_its_second(one_shard, tmp_path):
    port = int(one_shard.address.split(":")[1])
    # Once its queue is full, a listener drops further attempts without a word.
    with (
        socket.create_server(("127.0.0.2", port), backlog=0),
        socket.create_connection(("127.0.0.2", port)),
    ):
        result = status(Faults(tmp_path / "faults"), f"127.0.0.2_127.0.0.1.test:{port}", "10s")
    assert result.returncode == 0, result.stderr


def test_a_name_server_that_hangs_takes_no_longer_than_the_timeout(tmp_path):
    faults = Faults(tmp_path / "faults")
    faults.hang_name_server()
    result = status(faults, f"127.0.0.1.test:{free_ports(1)[0]}", "500ms")
    assert result.returncode == 3 and "no name server has answered" in result.stderr


def test_a_call_without_tls_names_its_host_for_a_proxy():
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        command = ["paramctl", "--endpoint", address, "--timeout=1s", "ls"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL), proxy.accept()[0] as connection:
            empty_settings = bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
            connection.sendall(empty_settings)
            sent = b""
            while b"GetCluster" not in sent or b"application/grpc" not in sent:
                more = connection.recv(65536)
                assert more
                sent += more
    assert address.encode() in sent
