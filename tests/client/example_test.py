"""`./dev run`, and the trainer that it runs."""

import os
import subprocess

import numpy as np
import pytest

import demo


def trainer(*arguments):
    return subprocess.run(
        ["libsvm_trainer", *map(str, arguments)], capture_output=True, text=True, check=False
    )


@pytest.fixture
def lines():
    """Samples whose label tells which of two features, with values in the thousands, is larger."""
    pairs = np.random.default_rng(0).integers(1, 5000, size=(300, 2))
    return [f"{'+1' if a > b else '-1'} 3:{a} 9000000000:{b}" for a, b in pairs]


def test_dev_run_reaches_its_accuracy_and_cleans_up(root, tmp_path):
    result = subprocess.run(
        [root / "dev", "run"],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    assert "The digests are equal." in result.stdout
    word, accuracy = result.stdout.splitlines()[-1].split()
    assert word == "accuracy" and float(accuracy) >= 0.95
    assert not list(tmp_path.glob("paramd-*"))


@pytest.mark.parametrize("mode", demo.MODES)
def test_four_trainers_learn_the_digits_in_every_mode(mode, cluster, tmp_path):
    train, test = demo.write_digits(tmp_path)
    demo.train_on(cluster, ["libsvm_trainer", "--train", train, "--mode", mode], 4)
    result = trainer(
        "--train",
        train,
        "--test",
        test,
        "--mode",
        mode,
        "--epochs=0",
        "--endpoint",
        cluster.address,
    )
    assert float(result.stdout.split()[-1]) >= 0.94


def test_one_trainer_prints_the_same_locally_and_on_a_cluster(cluster, lines, tmp_path):
    (file := tmp_path / "samples").write_text("\n".join(lines))
    local = trainer("--train", file, "--test", file, "--epochs=30")
    assert float(local.stdout.split()[-1]) > 0.95
    assert (
        trainer(
            "--train", file, "--test", file, "--epochs=30", "--endpoint", cluster.address
        ).stdout
        == local.stdout
    )


def test_a_file_as_people_save_it_reads_like_a_clean_one(lines, tmp_path):
    (clean := tmp_path / "clean").write_text("\n".join(lines) + "\n")
    varied = [
        line.replace("+1", "1.0", i % 2).replace(" ", " \tQID:1 ", 1) + " # note\r\n"
        for i, line in enumerate(lines)
    ]
    (messy := tmp_path / "messy").write_bytes(
        ("\ufeff# heading\r\n\r\n" + "\r\n".join(varied)).encode()
    )
    assert (
        trainer("--train", messy, "--test", messy).stdout
        == trainer("--train", clean, "--test", clean).stdout
        != ""
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"1 1:1\n0 2:0,5\n", "line 2: '2:0,5' is not INDEX:VALUE"),
        (b"label,a,b\n", "line 1: the label 'label,a,b' is not a number"),
        (b"1 1:nan\n", "'1:nan'"),
        ("1 1:1\n".encode("utf-16"), "not UTF-8"),
        (b"1 1:1\n", "1 distinct labels"),
        (b"\n", "no samples"),
    ],
)
def test_a_bad_file_is_named(tmp_path, data, cause):
    (file := tmp_path / "samples").write_bytes(data)
    result = trainer("--train", file)
    assert result.returncode == 1 and str(file) in result.stderr and cause in result.stderr
