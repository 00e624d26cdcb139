"""`python -m paramd.run` and `paramd.local` start what training needs, and leave nothing behind."""

import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import paramd

BATCHES = 250

# Each batch of each rank has a weight and a row of its own. Adagrad's first step is -1 whatever the
# size of the round, and a second would add to it.
COUNTS = f"""
import os, pathlib, time, torch, paramd
client = paramd.Client()
rule = paramd.Adagrad(lr=1, eps=1e-12)
model = torch.nn.Module()
model.dense = torch.nn.Parameter(torch.zeros(4 * {BATCHES}))
model.table = paramd.torch.Embedding(client, "t", 1, optimizer=rule, init=paramd.Constant(0))
optimizer = paramd.torch.Optimizer(client, model, rule)
first = optimizer.record or 0
for batch in range(first, {BATCHES}):
    place = client.rank * {BATCHES} + batch
    optimizer.zero_grad()
    (model.dense[place] + model.table(torch.tensor(place))).sum().backward()
    time.sleep(0.02)
    optimizer.step(record=batch + 1)
    if batch == first + 5:
        pathlib.Path(f"rank-{{client.rank}}-{{os.getpid()}}").touch()
"""

STEPS_AND_FAILS = """
import paramd
with paramd.Client() as client:
    client.create("w", [0.0], optimizer=paramd.SGD())
    client.push({"w": [1.0]})
raise SystemExit(3)
"""

WAITS = """
import os, sys, time, paramd
paramd.Client().list()
print(os.getpid(), flush=True)
# Python misses a signal that comes just before a sleep, until that ends.
while True:
    time.sleep(0.1)
"""


def until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def descendants(pid):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return [found for child in map(int, children) for found in (child, *descendants(child))]


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PARAMD_ENDPOINT", raising=False)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    started = []

    def launch(script, *flags, module=("-m", "paramd.run")):
        Path("train.py").write_text(script)
        started.append(
            subprocess.Popen(
                [sys.executable, *module, *flags, "train.py"],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return started[-1]

    yield launch
    for process in started:
        with process:
            process.kill()


def test_no_gradient_counts_twice_or_never_while_trainers_are_killed(launch, tmp_path):
    kills = int(os.getenv("PARAMD_RUN_KILLS", "4"))
    run = launch(COUNTS, "--trainers=4", "--shards=2", "--data-dir=state")
    chance = random.Random(0)
    for kill in range(kills):
        (sign,) = until(lambda kill=kill: list(tmp_path.glob(f"rank-{kill % 2 * 3}-*")))
        sign.unlink()
        time.sleep(chance.uniform(0, 0.3))
        os.kill(int(sign.name.rpartition("-")[2]), signal.SIGKILL)
    log = run.communicate(timeout=300)[1]
    assert run.returncode == 0 and log.count("starting it again") == kills, log
    with paramd.local(2, data_dir="state") as cluster, cluster.client() as client:
        np.testing.assert_allclose(client.pull("dense"), -1, rtol=1e-5)
        np.testing.assert_allclose(client.pull("t", range(4 * BATCHES)), -1, rtol=1e-5)
        # The others have taken rounds while a rank was away.
        assert client.describe("dense").step > BATCHES


def test_a_script_that_fails_at_once_ends_the_run_with_its_code(launch):
    run = launch(
        "import os, sys, time\nsys.exit(7) if os.environ['RANK'] == '1' else time.sleep(600)",
        "--trainers=2",
    )
    assert "rank 1 exited with 7; ending the run" in run.communicate(timeout=120)[1]
    assert run.returncode == 7


def test_a_trainer_that_keeps_failing_is_started_a_bounded_number_of_times(launch):
    run = launch(STEPS_AND_FAILS, "--max-restarts=2")
    assert run.communicate(timeout=120)[1].count("starting it again") == 2
    assert run.returncode == 3


def test_a_run_uses_the_endpoint_and_the_job_that_it_is_given(launch, three_shards):
    script = "import paramd\nc = paramd.Client()\nc.create(f'w{c.rank}of{c.trainers}', [0.0])"
    assert (
        launch(script, "--trainers=2", f"--endpoint={three_shards.address}", "--job=launched").wait(
            120
        )
        == 0
    )
    assert {info.name for info in paramd.Client(three_shards.address, job="launched").list()} == {
        "w0of2",
        "w1of2",
    }


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("owner", ["run", "local"])
def test_nothing_is_left_when_the_owner_is_ended(launch, tmp_path, owner, ending):
    if owner == "run":
        process = launch(WAITS, "--shards=2")
    else:
        process = launch(WAITS.replace("paramd.Client()", "paramd.local(2).client()"), module=())
    assert process.stdout.readline()
    started = descendants(process.pid)
    assert len(started) >= 3 and list((tmp_path / "tmp").iterdir())
    process.send_signal(ending)
    process.wait(120)
    until(lambda: not any(map(alive, started)))
    assert not list((tmp_path / "tmp").iterdir())


def test_a_local_cluster_keeps_its_state_in_a_directory(tmp_path):
    with paramd.local(2, data_dir=tmp_path) as cluster, cluster.client() as client:
        client.create("w", [1.0, 2.0])
    with paramd.local(2, data_dir=tmp_path) as cluster, cluster.client() as client:
        assert client.pull("w").tolist() == [1, 2]


def test_a_local_cluster_that_cannot_start_says_why():
    with pytest.raises(paramd.Error, match="max-memory"):
        paramd.local(flags=["--max-memory=much"])


@pytest.mark.parametrize("flag", ["--trainers=0", "--trainers=2.5", "--shards=1,5", "--job="])
def test_a_bad_flag_is_refused_by_name(launch, flag):
    run = launch("", flag)
    assert flag.partition("=")[0] in run.communicate(timeout=120)[1].splitlines()[-1]
    assert run.returncode == 2
