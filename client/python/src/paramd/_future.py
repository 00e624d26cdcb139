from collections.abc import Callable
from typing import Any

from . import _native
from ._tensors import StaleGradient


class Future[T]:
    """A call that runs on the client's own thread. Its arrays must stay as they are until it is done."""

    def __init__(
        self, call: _native.Call, select: Callable[[dict[str, Any], list[StaleGradient]], T]
    ) -> None:
        self._call = call
        self._select = select
        self._observed = False

    def done(self) -> bool:
        """Whether `result` would return at once."""
        return self._call.done()

    def result(self) -> T:
        """Waits, and returns or raises what the blocking call would have."""
        try:
            outputs, stale = self._call.wait()
        finally:
            self._observed = self.done()
        return self._select(outputs, [StaleGradient(*gradient) for gradient in stale])
