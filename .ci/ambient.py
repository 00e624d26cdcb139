"""Keeps the operating system's clocks, threads and randomness out of the daemon and the client.

A simulation cannot schedule or replay them. proto/base has what to use in their place.
"""

import re
import subprocess
import sys
from pathlib import Path

INSTEAD = {
    "Now() or WallTime()": r"absl::Now|_clock::now|clock_gettime|gettimeofday|\btime\((nullptr|0)",
    "Sleep() or Backoff": r"absl::SleepFor|this_thread|\b(u|nano)?sleep\(|sched_yield",
    "Future, Task or Detach()": r"std::(j?thread|async)\b|pthread_create",
    "Mutex or Notification": r"std::(\w*mutex|condition_variable\w*|latch|barrier)\b"
    r"|absl::(Mutex|CondVar|Notification|BlockingCounter)\b",
    "RandomId()": r"absl::\w*BitGen|std::random_device|\b(s?rand|srandom|getrandom)\(",
}

# These are the real environment, which a simulation replaces or never enters.
REAL = {
    "proto/base/environment.cc",
    "proto/base/executor.cc",
    "proto/base/mutex.h",
    "proto/base/parallel.cc",
    "proto/net/frames.cc",
}


def faults(path: str) -> list[str]:
    found = []
    for number, line in enumerate(Path(path).read_text().splitlines(), 1):
        for remedy, pattern in INSTEAD.items():
            if match := re.search(pattern, line.partition("//")[0]):
                found.append(f"{path}:{number}: use {remedy} in place of {match[0]}")
    return found


def main() -> None:
    folders = ("client", "optimizer", "proto", "server")
    patterns = [f"{folder}/*.{suffix}" for folder in folders for suffix in ("cc", "h")]
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    paths = subprocess.check_output(listing, text=True).split()
    found = [fault for path in paths if path not in REAL for fault in faults(path)]
    sys.exit("\n".join(found) or None)


if __name__ == "__main__":
    main()
