"""Shows that the simulator finds bugs. It plants each in a copy of the checkout, and simulates."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent.parent


class Bug(NamedTuple):
    name: str
    path: str
    right: str
    wrong: str


BUGS = [
    Bug("no-file-sync", "proto/storage/file_system.cc", "RETURN_IF_ERROR(file_->Sync());", ""),
    Bug(
        "no-directory-sync",
        "proto/storage/file_system.cc",
        "return fs.SyncDirectory(Parent(to));",
        "return absl::OkStatus();",
    ),
    Bug(
        "replaced-leader-is-obeyed",
        "server/shard/shard.cc",
        "if (term < std::max",
        "if (false && term < std::max",
    ),
    Bug(
        "replaced-primary-acknowledges",
        "server/host/pool_agent.cc",
        "->shipper().Disown();",
        "->shipper().Release();",
    ),
    Bug(
        "repeat-is-applied",
        "server/job/pushes.cc",
        "return passage.position == Position::kRepeat",
        "return (passage.position == Position::kRepeat && !trainer.push)",
    ),
    Bug(
        "stopped-standby-stores-nothing",
        "server/host/pool_agent_stop.cc",
        "return whole ?",
        "return false && whole ?",
    ),
    Bug(
        "hung-disk-is-not-noticed",
        "server/runtime/bounded_calls.cc",
        "std::min(timeout, most);",
        "absl::InfiniteDuration() + most;",
    ),
    Bug(
        "answer-before-the-standby",
        "server/api/node_calls.cc",
        "return who.shard().standby().Confirm(Patience(call));",
        "return absl::OkStatus();",
    ),
    Bug("cut-does-not-catch-up", "server/job/job_cuts.cc", "CatchUp(progress);", "(void)progress;"),
    Bug(
        "resize-drops-open-rounds",
        "server/shard/slot_migration.cc",
        "job->replication().SendOpenRounds(*outflow.shipper);",
        "(void)job;",
    ),
    Bug(
        "crash-passes-for-a-stop",
        "server/shard/cut_participant.cc",
        "if (resumes)",
        "if (false && resumes)",
    ),
    Bug(
        "standby-is-ready-too-soon",
        "server/shard/standby_session.cc",
        "  SendPages(",
        "  Reach(v1::Seat::SYNCED);\n  SendPages(",
    ),
]


def is_found(bug: Bug, copy: Path, seeds: int) -> bool:
    source = copy / bug.path
    right = source.read_text()
    source.write_text(right.replace(bug.right, bug.wrong))
    command = [copy / "dev", "simulate", f"--count={seeds}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    source.write_text(right)
    failures = [line for line in result.stdout.splitlines() if line.startswith("seed ")]
    if result.returncode != 0 and not failures:
        sys.exit(f"{result.stderr}\n{bug.name} does not build")
    print(f"{bug.name}: {failures[0] if failures else 'NOT FOUND'}", flush=True)
    return bool(failures)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev plant", description=__doc__)
    parser.add_argument("bugs", nargs="*", metavar="BUG", help=", ".join(bug.name for bug in BUGS))
    parser.add_argument("--count", type=int, default=2000, help="the most seeds for each")
    arguments = parser.parse_args()
    if unknown := set(arguments.bugs) - {bug.name for bug in BUGS}:
        parser.error(f"there is no bug {min(unknown)!r}")
    chosen = [bug for bug in BUGS if not arguments.bugs or bug.name in arguments.bugs]
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory) / "paramd"
        shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns("bazel-*", ".git", "dist"))
        try:
            found = sum(is_found(bug, copy, arguments.count) for bug in chosen)
        finally:
            subprocess.run(
                [copy / "dev", "bazel", "clean", "--expunge"], capture_output=True, check=False
            )
    print(f"{found} of {len(chosen)} planted bugs were found")
    sys.exit(found != len(chosen))


if __name__ == "__main__":
    main()
