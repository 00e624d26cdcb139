"""paramctl, as people and scripts use it."""

import json
import os
import pty
import shutil
import subprocess

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import paramd
from local_cluster import LocalCluster, free_ports
from stock import StockClient, paramctl

IDS = [5, 2**64 - 1, *range(100, 3000)]


@pytest.fixture
def client(cluster, monkeypatch):
    monkeypatch.setenv("PARAMD_ENDPOINT", cluster.addresses[1])
    client = StockClient(cluster.address)
    client.create("w", "optimizer { sgd { lr: 0.5 } }", np.array([[1, 2.5], [-3, 0.1]], np.float32))
    client.create("items", "dim: 2 optimizer { adagrad {} } init { constant { value: 1 } }")
    client.push("items", np.ones((len(IDS), 2), np.float32), IDS)
    return client


def ctl_json(*arguments):
    result = paramctl("--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_tables_are_aligned_and_json_has_the_same_facts(client):
    header, items, w = paramctl("ls").stdout.splitlines()
    assert items.split()[:7] == ["items", "float32", "[*,", "2]", "adagrad", "1", str(len(IDS))]
    assert header.index("OPTIMIZER") == items.index("adagrad") == w.index("sgd")
    assert [(t["name"], t["step"], t["rows"]) for t in ctl_json("ls")] == [
        ("items", 1, len(IDS)),
        ("w", 0, 0),
    ]
    assert "sgd { lr: 0.5 }" in paramctl("show", "w").stdout
    assert paramctl("get", "w").stdout == "1 2.5\n-3 0.1\n"
    assert ctl_json("get", "items", "--ids", f"{2**64 - 1},7")["values"] == [0.99, 0.99, 1, 1]
    assert ctl_json("--job", "other", "ls") == []
    assert ctl_json("digest")["digest"] == paramctl("digest").stdout.strip()


def test_set_changes_the_rate(client):
    assert ctl_json("set", "w", "--lr", "2")["first_step"] == 1
    assert ctl_json("show", "w")["lr"] == 2
    client.push("w", np.ones(4, np.float32))
    assert client.pull("w")[0, 0] == -1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["set", "w", "--lr", "0,001"], "it has a comma"),
        (["set", "w", "--lr", "1_0"], "is not a number"),
        (["set", "w", "--lr", "nan"], "is not a number"),
        (["get", "items", "--ids", "0x10"], "is not a whole number"),
        (["--timeout", "5", "ls"], "is not a time"),
    ],
)
def test_a_number_is_read_whole_or_refused(client, arguments, cause):
    result = paramctl(*arguments)
    assert result.returncode == 2 and cause in result.stderr
    client.push("w", np.ones(4, np.float32))
    assert client.pull("w")[0, 0] == 0.5


def test_each_kind_of_failure_has_its_exit_code(client, cluster, tmp_path):
    assert paramctl("snapshot", "save", "s", "--to", tmp_path / "s").returncode == 0
    (tmp_path / "s/part-0002").write_bytes(b"")
    nobody = f"127.0.0.1:{free_ports(1)[0]}"
    for code, cause, arguments in [
        (2, "subcommand", []),
        (2, "'stauts'", ["stauts"]),
        (2, "'safe'", ["snapshot", "safe", "s"]),
        (2, "either names or --all", ["rm", "w", "--all"]),
        (4, "'nope'", ["rm", "w", "nope", "--yes"]),
        (2, "lr is -1", ["set", "w", "--lr=-1"]),
        (2, "--ids", ["get", "items"]),
        (2, "not a whole number", ["get", "items", "--ids=-1"]),
        (2, "--only: it is empty", ["snapshot", "restore", "s", "--only", "", "--yes"]),
        (2, "not a regular file", ["export", tmp_path]),
        (2, "either", ["snapshot", "restore"]),
        (2, "no shard 3", ["snapshot", "restore", "s", "--shard=3", "--yes"]),
        (3, nobody, ["--endpoint", nobody, "--timeout=100ms", "ls"]),
        (4, "'nope'", ["show", "nope"]),
        (4, "no snapshot", ["snapshot", "verify", "--from", tmp_path]),
        (5, "already", ["snapshot", "save", "s"]),
        (5, "already", ["snapshot", "save", "t", "--to", tmp_path / "s"]),
        (
            6,
            "part-0002 is damaged",
            ["--endpoint", nobody, "snapshot", "verify", "--from", tmp_path / "s"],
        ),
    ]:
        result = paramctl(*arguments)
        assert (result.returncode, result.stdout) == (code, ""), arguments
        assert cause in result.stderr

    assert "would not survive the loss of a machine" in paramctl("status").stdout
    cluster.processes[0].kill()
    result = paramctl("--json", "status")
    assert result.returncode == 3
    assert [shard["state"] for shard in json.loads(result.stdout)["shards"]] == [
        "unreachable",
        "serving",
        "serving",
    ]


def test_anything_destructive_asks_first(client, tmp_path):
    file = tmp_path / "weights.safetensors"
    assert paramctl("export", file).returncode == paramctl("snapshot", "save", "s").returncode == 0
    for arguments in (
        ["export", file],
        ["import", file],
        ["snapshot", "restore", "s"],
        ["snapshot", "rm", "s"],
        ["rm", "w"],
    ):
        client.push("w", np.ones(4, np.float32))
        before = (ctl_json("digest"), ctl_json("snapshot", "list"), file.read_bytes())
        for answer in ("", "n\n", "\n"):
            result = paramctl(*arguments, answer=answer)
            assert result.returncode == 7 and "[y/N]" in result.stderr
        assert (ctl_json("digest"), ctl_json("snapshot", "list"), file.read_bytes()) == before
        assert paramctl(*arguments, answer="Yes\r\n").returncode == 0
    assert [tensor["name"] for tensor in ctl_json("ls")] == ["items"]


def test_rm_takes_several_names_or_the_whole_job(client):
    for name in "ab":
        client.create(name, "dim: 1")
    with paramd.Client() as tied:
        parameter = paramd.Parameter("c", [1.0])
        tied.create_all([parameter, paramd.Alias("d", parameter)])
    assert ctl_json("rm", "b", "a", "b", "--yes")["removed"] == ["a", "b"]
    assert ctl_json("--job", "other", "rm", "--all")["removed"] == []
    assert paramctl("rm", "--all", answer="n\n").returncode == 7
    assert ctl_json("rm", "--all", "--yes")["removed"] == ["c", "d", "items", "w"]
    assert ctl_json("ls") == []


def test_status_does_not_guess_whether_a_silent_shard_has_its_backup(tmp_path):
    with LocalCluster(tmp_path, 2, [f"--backup-dir={tmp_path}/backups"]) as cluster:
        StockClient(cluster.address).create("t", "dim: 1")
        cluster.ctl("snapshot", "save", "s")
        cluster.processes[1].kill()
        assert "unknown while" in paramctl("--endpoint", cluster.address, "status").stdout


def test_long_work_draws_a_bar_on_a_terminal(client, tmp_path):
    client.create("big", "shape: 150000000 init { constant {} }")
    ours, theirs = pty.openpty()
    subprocess.run(
        ["paramctl", "snapshot", "save", "s", "--to", tmp_path / "s"], stderr=theirs, check=True
    )
    os.set_blocking(ours, False)
    assert b"MiB of 572" in os.read(ours, 1 << 16)


def test_safetensors_reads_an_export_and_an_import_brings_it_back(client, tmp_path):
    long = np.random.default_rng(0).normal(size=(300, 1001))
    client.create("long", "optimizer { adam {} }", long)
    client.create("counts", "", np.array([1, 2, 3], np.int32))
    client.create("tied", "shape: [2, 2] shares: 'w'")
    file = tmp_path / "weights.safetensors"
    assert paramctl("export", file).returncode == 0
    tensors = safetensors.numpy.load_file(file)
    assert sorted(tensors) == ["counts", "items", "items.ids", "long", "tied", "w"]
    assert np.array_equal(tensors["tied"], tensors["w"])
    assert np.array_equal(tensors["long"], long) and np.array_equal(tensors["w"], client.pull("w"))
    assert sorted(tensors["items.ids"].tolist()) == sorted(IDS)
    assert np.array_equal(tensors["items"], client.pull("items", tensors["items.ids"].tolist()))
    assert ctl_json("snapshot", "list") == []

    with LocalCluster(tmp_path / "other", 2) as other:
        other.ctl("import", file)
        copy = StockClient(other.address)
        for name in ("w", "long", "counts", "items", "tied"):
            assert copy.describe(name).definition == client.describe(name).definition
        assert np.array_equal(copy.pull("long"), long)
        assert np.array_equal(copy.pull("items", [*IDS, 1]), client.pull("items", [*IDS, 1]))


def test_transformers_and_accelerate_load_an_export_with_tied_weights(cluster, tmp_path):
    # They take seconds to import, and no other test needs them.
    import accelerate
    import transformers

    config = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model, blank = transformers.GPT2LMHeadModel(config), transformers.GPT2LMHeadModel(config)
    with paramd.Client(cluster.address) as client:
        paramd.torch.Optimizer(client, model, paramd.SGD(lr=1))
    config.save_pretrained(tmp_path)
    cluster.ctl("export", tmp_path / "model.safetensors")
    accelerate.load_checkpoint_in_model(blank, f"{tmp_path}/model.safetensors", strict=True)
    for loaded in (blank, transformers.GPT2LMHeadModel.from_pretrained(tmp_path)):
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_imports_what_safetensors_wrote(client, tmp_path):
    halves = torch.tensor([0.1, -65504, 6e-8, float("inf")])
    tensors = {
        "w": torch.eye(2),
        "items": torch.arange(6.0).reshape(3, 2),
        "half": halves.half(),
        "brain": halves.bfloat16(),
        "steps": torch.tensor(7),
        "mask": torch.tensor([True, False, True]),
        "small": torch.tensor([-128, 5], dtype=torch.int8),
        "new": torch.ones(2, 3),
        "new.ids": torch.tensor([10, 20]),
    }
    safetensors.torch.save_file(tensors, tmp_path / "f")
    assert (
        ctl_json("import", tmp_path / "f", "--yes", "--optimizer", "adam { lr: 0.1 }")["tensors"]
        == 8
    )
    assert client.pull("items", [2, 0]).tolist() == [[4, 5], [0, 1]]
    assert client.pull("new", [20]).tolist() == [[1, 1, 1]]
    assert client.describe("new").definition.optimizer.adam.lr == 0.1
    for name in ("w", "half", "brain", "steps", "mask", "small"):
        assert client.pull(name).tolist() == tensors[name].tolist()


def test_a_file_that_does_not_fit_changes_nothing(client, tmp_path):
    good = safetensors.numpy.save({"a": np.ones(3, np.float32)})
    digest = ctl_json("digest")
    for data, cause in [
        (
            safetensors.numpy.save({"a": np.ones(1), "w": np.ones(4, np.float32)}),
            "the file has float32 [4]",
        ),
        (safetensors.numpy.save({"a": np.ones(1), "b": np.ones(1, np.complex64)}), "'C64'"),
        (
            safetensors.numpy.save({"w": np.ones((2, 2), np.float32), "w.ids": np.array([1, 0])}),
            "a table with ids",
        ),
        (good[:-1], "cut short"),
        (good + b"\0", "gaps"),
        (b"PK\3\4 a pickle in a zip", "length of a safetensors header"),
        (b"", "length of a safetensors header"),
    ]:
        (tmp_path / "f").write_bytes(data)
        result = paramctl("import", tmp_path / "f", "--yes")
        assert result.returncode == 2 and cause in result.stderr
    assert ctl_json("digest") == digest


def test_an_import_repairs_a_lost_table_and_keeps_what_survived(client, cluster, tmp_path):
    assert paramctl("export", tmp_path / "f").returncode == 0
    later = list(range(5000, 5100))
    client.push("items", np.ones((len(later), 2), np.float32), later)
    cluster.processes[2].kill()
    cluster.processes[2].wait()
    shutil.rmtree(cluster.data_dir(2))
    cluster.start(2)
    cluster.wait()
    assert paramctl("status").returncode == paramctl("export", tmp_path / "torn").returncode == 6
    assert (
        paramctl("import", tmp_path / "f", "--yes").returncode == paramctl("status").returncode == 0
    )
    np.testing.assert_allclose(client.pull("items", IDS), 0.99)
    assert set(client.pull("items", later).ravel()) == {np.float32(0.99), 1}
    assert ctl_json("show", "items")["step"] == 2


def test_rows_are_listed_deleted_and_loaded_back_with_their_state(client, tmp_path):
    digest = paramctl("digest").stdout
    (whole := tmp_path / "whole").write_text(paramctl("scan", "items", "--state").stdout)
    assert "5 0.99 0.99 1 1" in whole.read_text().splitlines()
    assert {row["id"]: row["values"] for row in ctl_json("scan", "items")} == {
        str(id_): [0.99, 0.99] for id_ in IDS
    }
    assert paramctl("rm", "items", "--ids", "5").returncode == 7
    assert ctl_json("rm", "items", "--ids", f"5,5,6,{2**64 - 1}", "--yes")["rows"] == 2
    assert paramctl("contains", "items", "--ids", "5,100").stdout == "5 no\n100 yes\n"
    assert paramctl("get", "items", "--ids", "5,100", "--missing=-1").stdout == "-1 -1\n0.99 0.99\n"
    assert "--step" in paramctl("load", "items", whole, "--yes").stderr
    assert ctl_json("load", "items", whole, "--step", "1", "--yes")["rows"] == len(IDS)
    assert paramctl("digest").stdout == digest


def test_load_reads_a_file_as_people_save_it_or_names_the_line(client, tmp_path):
    (file := tmp_path / "rows").write_bytes(b"\xef\xbb\xbf7\t1.5  -2E0 \r\n\r\n8 1e-45 +3")
    assert ctl_json("load", "items", file, "--yes")["rows"] == 2
    assert paramctl("get", "items", "--ids", "7,8").stdout == "1.5 -2\n1e-45 3\n"
    for line in ("9 1,5 2", "9 1", "9,1,2", "id a b", "9 1e39 0"):
        file.write_text(f"7 0 0\n{line}\n")
        result = paramctl("load", "items", file, "--yes")
        assert result.returncode == 2 and "line 2" in result.stderr
    assert paramctl("get", "items", "--ids", "7").stdout == "1.5 -2\n"


@pytest.mark.parametrize("ids", [["--ids", ""], ["--ids", ","], ["--ids="], ["--ids", "[]"]])
def test_an_empty_list_of_ids_does_not_remove_the_table(client, ids):
    assert paramctl("--yes", "rm", "items", *ids).returncode == 2
    assert ctl_json("show", "items")["rows"] == len(IDS)


def test_set_changes_the_definition_and_a_snapshot_replaces_its_namesake(client):
    assert paramctl("snapshot", "save", "best").returncode == 0
    changes = ["--optimizer", "adam { lr: 0.25 }", "--mode", "sync", "--expire-after", "9"]
    refused = paramctl("set", "items", *changes)
    assert refused.returncode == 7 and "drop its sum" in refused.stderr
    shown = paramctl("set", "items", *changes, "--yes").stdout
    assert all(text in shown for text in ("adam { lr: 0.25", "SYNC", "9 steps"))
    assert paramctl("snapshot", "save", "best").returncode == 5
    assert paramctl("snapshot", "save", "best", "--replace").returncode == 0
    assert "SYNC" not in paramctl("set", "items", "--mode", "async").stdout
    assert paramctl("snapshot", "restore", "best", "--yes").returncode == 0
    assert paramctl("show", "items").stdout.count("SYNC") == 1
    assert paramctl("get", "items", "--ids", "5").stdout == "0.99 0.99\n"
    for wrong in (["--mode", "synch"], ["--optimizer", "adma {}"], []):
        result = paramctl("set", "items", *wrong)
        assert result.returncode == 2 and "".join(wrong[:1]) in result.stderr
