"""Child processes that do not outlive their parent. It needs only the standard library."""

import ctypes
import os
import signal
from collections.abc import Callable

_PR_SET_PDEATHSIG = 1


def bound_to_parent(death: signal.Signals) -> Callable[[], None]:
    """Returns a `preexec_fn` that has the child get `death` when the thread that started it ends."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

    def bind() -> None:
        prctl(_PR_SET_PDEATHSIG, int(death), 0, 0, 0)
        if os.getppid() != parent:
            os._exit(1)

    return bind
