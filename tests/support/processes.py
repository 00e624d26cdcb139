"""What a process uses, from /proc."""

from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    mebibytes: float
    threads: int
    descriptors: int
    ticks: int


def status_mebibytes(pid, field):
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def usage(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    # Shared memory is the trainers': they make it, and it goes with them.
    mebibytes = int(fields[21]) / 256 - status_mebibytes(pid, "RssShmem")
    return Usage(mebibytes, int(fields[17]), descriptors, int(fields[11]) + int(fields[12]))


def peak_mebibytes(pid):
    """The most that has ever been resident, shared memory included."""
    return status_mebibytes(pid, "VmHWM")
