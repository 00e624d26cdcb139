"""A real etcd passes the contract tests that the simulated one does."""

import os
import subprocess
from pathlib import Path

from etcd import Etcd


def test_a_real_etcd_keeps_the_contract(tmp_path):
    etcd = Etcd(tmp_path)
    etcd.start()
    try:
        program = Path(os.environ["PARAMD_BUILD"]) / "tests/simulation/metadata_store_test"
        environment = {**os.environ, "PARAMD_TEST_ETCD": etcd.addresses[0]}
        result = subprocess.run(
            [program], env=environment, capture_output=True, text=True, check=False
        )
    finally:
        etcd.stop()
    assert result.returncode == 0 and "[  PASSED  ] 5 tests" in result.stdout, result.stdout
