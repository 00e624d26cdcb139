"""Trains on two shards, then moves the result to three shards through a snapshot."""

import argparse
import contextlib
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from local_cluster import LocalCluster

MODES = ("async", "damped", "sync", "bounded", "delta", "elastic")


def say(text: str) -> None:
    print(text, flush=True)


def write_digits(directory: Path) -> tuple[Path, Path]:
    """Writes scikit-learn's digits as LIBSVM files, with every fifth row held out."""
    from sklearn.datasets import dump_svmlight_file, load_digits

    images, labels = load_digits(return_X_y=True)
    train, test = directory / "digits.train", directory / "digits.test"
    for path, held_out in ((train, False), (test, True)):
        rows = [row for row in range(len(labels)) if (row % 5 == 0) == held_out]
        dump_svmlight_file(images[rows] / 16, labels[rows], str(path))
    return train, test


def train_on(cluster: LocalCluster, trainer_command: list[str], count: int) -> None:
    command = [*trainer_command, "--endpoint", cluster.address]
    with contextlib.ExitStack() as stack:
        trainers = []
        for rank in range(count):
            trainers.append(
                stack.enter_context(
                    subprocess.Popen([*command, f"--trainers={count}", f"--rank={rank}"])
                )
            )
            stack.callback(trainers[-1].kill)
        for trainer in trainers:
            if trainer.wait() != 0:
                raise subprocess.CalledProcessError(trainer.returncode, command)


def run(directory: Path, train: Path, test: Path, mode: str, trainers: int) -> None:
    trainer = ["libsvm_trainer", "--train", str(train), "--mode", mode]
    evaluate = [*trainer, "--test", str(test), "--epochs=0"]
    # A mistake in either file shows here, before anything has started.
    subprocess.run(evaluate, stdout=subprocess.DEVNULL, check=True)

    snapshot = directory / "snapshot"
    with LocalCluster(directory / "two", 2) as two:
        say(f"Training with {trainers} {mode} trainers on 2 shards: {', '.join(two.addresses)}")
        train_on(two, trainer, trainers)
        say(f"\n{two.ctl('ls')}")
        two.ctl("snapshot", "save", "trained", "--to", snapshot)
        saved = two.ctl("digest").strip()
        say(f"Saved a snapshot of 2 shards: digest {saved}")

    with LocalCluster(directory / "three", 3) as three:
        three.ctl("snapshot", "restore", "--from", snapshot, "--yes")
        restored = three.ctl("digest").strip()
        say(f"Restored it onto 3 shards:    digest {restored}")
        if restored != saved:
            sys.exit("The digests differ.")
        say("The digests are equal.\n")
        subprocess.run([*evaluate, "--endpoint", three.address], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev run", description=__doc__)
    parser.add_argument("--train", type=Path, metavar="FILE", help="LIBSVM samples [digits]")
    parser.add_argument("--test", type=Path, metavar="FILE", help="held-out LIBSVM samples")
    parser.add_argument("--mode", type=str.lower, choices=MODES, default="async", help="[async]")
    parser.add_argument(
        "--trainers", type=int, choices=range(1, 65), default=2, metavar="N", help="[2]"
    )
    arguments = parser.parse_args()
    if (arguments.train is None) != (arguments.test is None):
        parser.error("--train and --test go together")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it cleans up too.
    with tempfile.TemporaryDirectory(prefix="paramd-") as name:
        directory = Path(name)
        train, test = (
            (arguments.train, arguments.test) if arguments.train else write_digits(directory)
        )
        try:
            run(directory, train, test, arguments.mode, arguments.trainers)
        except subprocess.CalledProcessError:
            sys.exit(1)  # The program has said why.
        except KeyboardInterrupt:
            sys.exit(130)


if __name__ == "__main__":
    main()
