"""Runs the blocks of the docs that are not compiled, and follows their links."""

import os
import re
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import safetensors.numpy

from local_cluster import free_ports


def blocks(page, language):
    pattern = rf"^ *```{re.escape(language)}\n(.*?)^ *```$"
    return [textwrap.dedent(block) for block in re.findall(pattern, page.read_text(), re.S | re.M)]


def pages(root):
    return [root / "README.md", *root.glob("docs/*.md")]


def run_shell(page, directory):
    ports = dict(zip(("7400", "7401", "7402", "7403", "7379", "7380"), free_ports(6), strict=True))
    script = re.sub(r"(?<=:)7\d{3}", lambda port: str(ports[port[0]]), "".join(blocks(page, "sh")))
    environment = os.environ | {"PARAMD_ENDPOINT": f"127.0.0.1:{ports['7400']}"}
    with subprocess.Popen(
        ["bash", "-exc", script], cwd=directory, env=environment, process_group=0
    ) as shell:
        if shell.wait() != 0:
            os.killpg(shell.pid, signal.SIGKILL)
    assert shell.returncode == 0


def test_the_operators_commands_succeed(root, tmp_path):
    model = {
        "fc.weight": np.eye(2, dtype=np.float32),
        "items": np.ones((1, 4)),
        "items.ids": np.array([1]),
    }
    safetensors.numpy.save_file(model, tmp_path / "model.safetensors")
    run_shell(root / "docs/operations.md", tmp_path)
    assert (tmp_path / "shard-1/shutdown").exists() and (
        tmp_path / "copies/week-1/manifest"
    ).exists()


def test_the_pool_forms_grows_and_stops(root, tmp_path):
    run_shell(root / "docs/pools.md", tmp_path)
    assert len(list(tmp_path.glob("data-*/shutdown"))) == 2


def test_the_architecture_page_names_every_folder_of_the_server(root):
    named = set(re.findall(r"`(server/\w+)/`", (root / "docs/architecture.md").read_text()))
    assert named == {f"server/{path.name}" for path in (root / "server").iterdir() if path.is_dir()}


def test_the_stock_client_example_runs(root, one_shard):
    (example,) = blocks(root / "docs/protocol.md", "python")
    subprocess.run(
        [sys.executable, "-c", example.replace("127.0.0.1:7400", one_shard.address)], check=True
    )
    assert one_shard.ctl("get", "w") == "0.5 0\n"


@pytest.mark.parametrize(
    ("page", "trainers"),
    [("README.md", 2), ("docs/pytorch.md", 2), ("docs/recipes.md", 1), ("docs/python.md", 1)],
)
def test_the_python_examples_run_with_one_command(root, tmp_path, page, trainers):
    changed = [
        re.sub(r"^-.*\n|^[+ ]", "", diff, flags=re.M) for diff in blocks(root / page, "diff")
    ]
    script = "".join(["import torch\n"] * len(changed) + changed + blocks(root / page, "python"))
    (tmp_path / "train.py").write_text(script + "print('done')")
    command = [sys.executable, "-m", "paramd.run", "--trainers", str(trainers), "train.py"]
    assert subprocess.check_output(command, cwd=tmp_path, text=True).count("done") == trainers


def test_the_example_of_the_modes_runs(root, cluster):
    (example,) = blocks(root / "docs/modes.md", "python")
    subprocess.run(
        [sys.executable, "-c", example.replace("127.0.0.1:7400", cluster.address)], check=True
    )
    assert cluster.ctl("get", "b") == "-10\n"


def test_one_command_makes_working_credentials(root, tmp_path):
    run_shell(root / "docs/security.md", tmp_path)
    assert (tmp_path / "paramd-data/shutdown").exists()


def test_the_configs_train_the_example(root, tmp_path):
    (samples := tmp_path / "samples").write_text("0 1:1\n1 2:1\n" * 20)
    configs = [
        (kind, text)
        for page in pages(root)
        for kind in ("textproto", "json")
        for text in blocks(page, kind)
    ]
    assert len(configs) == 3
    for kind, text in configs:
        (config := tmp_path / f"config.{kind}").write_text(text)
        command = ["libsvm_trainer", "--train", samples, "--test", samples, "--config", config]
        assert subprocess.check_output(command, text=True).endswith("accuracy 1.000\n")


def test_excerpts_are_the_sources_own_text(root):
    sources = [" ".join(path.read_text().split()) for path in root.glob("optimizer/**/*.cc")]
    excerpts = blocks(root / "docs/optimizers.md", "c++")
    assert excerpts
    for excerpt in excerpts:
        assert any(" ".join(excerpt.split()) in source for source in sources)


def test_links_lead_somewhere(root):
    for page in pages(root):
        for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            text = target.read_text() if anchor else ""
            headings = [h.lower().replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.M)]
            assert not anchor or anchor in headings, (page, name, anchor)
