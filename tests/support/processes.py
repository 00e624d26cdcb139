"""What a process uses, from /proc."""

from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int
    ticks: int


def usage(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    # Shared memory is the trainers': they make it, and it goes with them.
    shared = int(Path(f"/proc/{pid}/status").read_text().partition("RssShmem:")[2].split()[0])
    mebibytes = int(fields[21]) / 256 - shared / 1024
    return Usage(mebibytes, int(fields[17]), descriptors, int(fields[11]) + int(fields[12]))
