"""The daemon's flags, and the mistakes that it refuses."""

import contextlib
import json
import os
import subprocess
import time

import numpy as np
import pytest

from local_cluster import LocalCluster, free_ports
from stock import StockClient, paramctl


def paramd(*arguments):
    return subprocess.run(
        ["paramd", *map(str, arguments)], capture_output=True, text=True, timeout=60, check=False
    )


@contextlib.contextmanager
def running(*arguments, **options):
    with subprocess.Popen(["paramd", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def await_detail(address, text):
    """Waits until the shard gives `text` as its reason not to serve."""
    for _ in range(600):
        result = paramctl("--endpoint", address, "status")
        if text in result.stdout:
            assert result.returncode == 3
            return
        time.sleep(0.1)
    pytest.fail(result.stdout)


def stop_all(cluster):
    for process in cluster.processes.values():
        process.terminate()
        assert process.wait() == 0


def test_help_and_version():
    assert "--peers" in paramd("--help").stdout
    assert paramd("--version").stdout == "paramd 0.1.0 (protocol 1)\n"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--listen=0.0.0.0:7400", "not a loopback address"),
        ("--listen=[::]:7400", "not a loopback address"),
        ("--listen=7400", "write HOST:PORT"),
        ("--peers=127.0.0.1:1,127.0.0.1:2", "127.0.0.1:7400 is not among"),
        ("--peers=127.0.0.1:7400,localhost:7400", "twice"),
        ("--snapshot-interval=5", "such as 30s"),
        ("--max-memory=lots", "--max-memory"),
        ("--max-memory=-1", "--max-memory"),
        ("--max-memory=8", "with its unit"),
        ("--max-memory=1,5GiB", "it has a comma"),
        ("--max-memory=1GiB2", "is not a size"),
        ("--max-connections=1e3", "is not a whole number"),
        ("--snapshot-interval=5m30", "is not a time"),
        ("--disk-timeout=0", "from 1s to 1h"),
        ("--peers=,", "--peers is empty"),
        ("--quota=ads", "write JOB=SIZE"),
        ("--credentials=missing", "no directory of credentials"),
        ("--mutual-tls", "TLS needs"),
        ("--config=missing.toml", "missing.toml"),
        ("--nope", "--nope"),
    ],
)
def test_a_bad_flag_is_named(tmp_path, flag, cause):
    result = paramd(flag, "--data-dir", tmp_path / "data")
    assert result.returncode == 2 and cause in result.stderr
    assert not (tmp_path / "data").exists()


def test_a_second_daemon_on_the_same_port_or_directory_says_why(one_shard, tmp_path):
    result = paramd("--listen", one_shard.address, "--data-dir", tmp_path)
    assert result.returncode == 1 and "already in use" in result.stderr
    result = paramd("--listen", *addresses(1), "--data-dir", one_shard.data_dir(0))
    assert result.returncode == 1 and "is in use by another paramd" in result.stderr
    one_shard.ctl("status")


def test_flags_come_before_the_config_file_and_that_before_the_environment(tmp_path):
    (address,) = addresses(1)
    config = tmp_path / "paramd.toml"
    text = '[Paramd]\nlisten = "0.0.0.0:1"\n\nMax_Memory = "8.5 gib"\nquota = ["ads=1GiB", "* = 2 GiB"]\n'
    config.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    environment = os.environ | {"PARAMD_MAX_MEMORY": "1GiB", "PARAMD_BACKUP_DIR": "copies"}
    flags = ["--config", config, "--listen", address, "--peers", address, "--data-dir", "data"]
    with running(*flags, env=environment, cwd=tmp_path):
        assert paramctl("--endpoint", address, "--timeout=60s", "ls").returncode == 0
        StockClient(address).create("t", "dim: 1")
        assert paramctl("--endpoint", address, "snapshot", "save", "s").returncode == 0
        status = json.loads(paramctl("--endpoint", address, "--json", "status").stdout)
    assert status["shards"][0]["memory_limit_bytes"] == (7 << 30) - (28 << 20)
    assert status["backed_up"] and (tmp_path / "copies/default").is_dir()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("named_by", ["--config", "PARAMD_CONFIG"])
def test_a_config_file_as_people_type_it_is_read_whole(tmp_path, line_end, named_by):
    (address,) = addresses(1)
    lines = ["# Staging", f"listen = {address}", "", "max-memory = 1 GiB  ; for now", "data_dir=d"]
    (tmp_path / "config").write_bytes(line_end.join(lines).encode())
    flags, variables = (
        ([named_by, "config"], {}) if "--" in named_by else ([], {named_by: "config"})
    )
    with running(*flags, env=os.environ | variables, cwd=tmp_path):
        assert paramctl("--endpoint", address, "--timeout=10s", "ls").returncode == 0
        status = json.loads(paramctl("--endpoint", address, "--json", "status").stdout)
    assert status["shards"][0]["memory_limit_bytes"] == 756 << 20 and (tmp_path / "d").is_dir()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b"max-memroy = 1GiB", "line 1: max-memroy is no option"),
        (b"\n[server]\nmax-memory = 1GiB", "line 2: the only heading is [paramd]"),
        (b"max-memory: 1GiB", "expected '='"),
        (b"max-memory = 1GiB\nmax_memory = 2GiB", "line 2: max-memory takes one value, once"),
        (b"max-memory = 1,5 GiB", "it has a comma"),
        (b'data-dir = "d', "a quote is not closed"),
        ("data-dir = \u201cd\u201d".encode(), "curly quote"),
        ("max-memory = 1GiB".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_line_of_a_config_file_that_is_not_understood_is_named(tmp_path, text, cause):
    (tmp_path / "config").write_bytes(text)
    result = paramd("--config", tmp_path / "config", "--listen", "0.0.0.0:1")
    assert result.returncode == 2 and cause in result.stderr


@pytest.mark.parametrize(
    ("variable", "text"), [("PARAMD_MAX_CONNECTIONS", "1 000"), ("PARAMD_INSECURE", "nope")]
)
def test_a_bad_variable_is_named(monkeypatch, variable, text):
    monkeypatch.setenv(variable, text)
    result = paramd("--listen", "0.0.0.0:1")
    assert result.returncode == 2 and variable in result.stderr


def test_shards_whose_peers_disagree_say_so(tmp_path):
    a, b, c = addresses(3)
    with (
        running("--listen", a, "--peers", f"{a},{b}", "--data-dir", tmp_path / "a"),
        running("--listen", b, "--peers", f"{a},{b},{c}", "--data-dir", tmp_path / "b"),
    ):
        for address in (a, b):
            await_detail(address, "the --peers lists disagree")
        assert "lists disagree" in paramctl("--endpoint", b, "ls").stderr


def test_changing_peers_over_existing_data_drops_nothing(cluster):
    start = np.arange(900_000, dtype=np.float32)
    StockClient(cluster.address).create("w", "", start)
    stop_all(cluster)
    a, b, c = cluster.addresses
    for peers in ([a], [a, b], [b, a, c], [a, b, c, *addresses(1)]):
        result = paramd(
            "--listen", a, "--peers", ",".join(peers), "--data-dir", cluster.data_dir(0)
        )
        assert result.returncode == 1 and "holds shard 0 of 3" in result.stderr

    # New addresses in the same order are the same cluster.
    with LocalCluster(cluster.directory, 3) as moved:
        assert np.array_equal(StockClient(moved.address).pull("w"), start)


def test_a_directory_of_another_cluster_is_not_taken_in(tmp_path):
    with LocalCluster(tmp_path / "a", 2) as ours, LocalCluster(tmp_path / "b", 2) as theirs:
        stop_all(ours)
        stop_all(theirs)
        ours.data_dir(1).rename(tmp_path / "aside")
        theirs.data_dir(1).rename(ours.data_dir(1))
        for shard in range(2):
            ours.start(shard)
        await_detail(ours.address, "from different clusters")
