"""Hosts on a switch, in network namespaces that reach nothing else."""

import os
import shutil
import subprocess
import sys

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "--mount"]
SWITCH = "10.0.0.100"


def run_isolated(script, directory, *arguments):
    """Runs a script in namespaces of its own, and returns what it prints."""
    if not shutil.which("ip") or subprocess.run([*ISOLATED, "true"], check=False).returncode != 0:
        pytest.skip("needs ip, and leave to make network namespaces")
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [*ISOLATED, sys.executable, script, *arguments]
    return subprocess.check_output(command, cwd=directory, env=environment, text=True)


def ip(*commands, host=None):
    where = [] if host is None else ["-netns", f"host{host}"]
    subprocess.run(["ip", *where, "-batch", "-"], input="\n".join(commands), text=True, check=True)


def make_hosts(count):
    """From within such a script, which is itself at SWITCH. Returns the hosts' addresses."""
    subprocess.run(["mount", "-t", "tmpfs", "none", "/run"], check=True)
    ip("link add switch type bridge", f"address add {SWITCH}/24 dev switch")
    ip("link set switch up", "link set lo up")
    addresses = [f"10.0.0.{host + 1}" for host in range(count)]
    for host, address in enumerate(addresses):
        ip(
            f"netns add host{host}",
            f"link add cable{host} type veth peer name eth0 netns host{host}",
            f"link set cable{host} master switch up",
        )
        ip(f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up", host=host)
    return addresses


def on(host):
    return ["ip", "netns", "exec", f"host{host}"]


def unplug(*hosts):
    ip(*(f"link set cable{host} nomaster" for host in hosts))


def plug(*hosts):
    ip(*(f"link set cable{host} master switch" for host in hosts))
