"""The simulator as a program: its fixed seeds, its replays, and its planted bugs."""

import os
import subprocess
from pathlib import Path

import pytest

from planted import BUGS


def simulate(*arguments):
    program = Path(os.environ["PARAMD_BUILD"]) / "tests/simulation/simulate"
    result = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
    return result.stdout.splitlines()


def test_the_fixed_seeds_pass():
    assert simulate("--count=1000")[-1].startswith("1000 seeds, 0 failed, ")


def test_a_seed_gives_the_same_trace_whatever_is_logged_and_however_many_run_at_once():
    """Each start of the program has other addresses, and so other orders in its hash maps."""
    totals = simulate("--seed=7001", "--count=8")[-1]
    assert simulate("--seed=7001", "--count=8", "--jobs=1", "--log=trace")[-1] == totals
    assert simulate("--seed=7002", "--count=8")[-1] != totals


def test_a_replay_prints_the_same_log():
    first, second = (simulate("--seed=7")[:-2] for _ in range(2))
    assert first == second and any("FAULT" in line for line in first)


@pytest.mark.parametrize("bug", BUGS, ids=lambda bug: bug.name)
def test_each_planted_bug_still_fits_the_code(root, bug):
    assert (root / bug.path).read_text().count(bug.right) == 1
