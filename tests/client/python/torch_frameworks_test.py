"""Under Lightning and under Trainer, a run that is killed and resumed matches plain PyTorch."""

import signal
import subprocess
import sys

import pytest
import torch

import frameworks
from twins import same


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_a_killed_run_resumes_and_has_the_best_model_of_plain_pytorch(job, tmp_path, framework):
    command = [sys.executable, frameworks.__file__, framework, tmp_path / "ours"]
    killed = subprocess.run(command, capture_output=True, text=True, check=False)
    assert killed.returncode == -signal.SIGKILL, killed.stderr

    train = getattr(frameworks, framework)
    ours = train(tmp_path / "ours", on_paramd=True, resumes=True)
    plain = train(tmp_path / "plain", on_paramd=False)
    same(ours, plain)
    assert not torch.allclose(plain["best"]["table.weight"], plain["last"]["table.weight"])
