"""The methods of Client for a table's rows, and for optimizer state."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidArgumentError

type Ids = NDArray[np.int64]

# As ScanOptions::Content.
WEIGHTS, WITH_STATE, IDS_ONLY = range(3)


class Tables:
    _connection: _native.Connection

    def delete(self, name: str, ids: Any) -> None:
        """Deletes rows, with their optimizer state. The ids are then as if never written."""
        self._connection.delete(name, ids)

    def contains(self, name: str, ids: Any) -> NDArray[np.bool_]:
        """Returns whether each id has a row."""
        return self._connection.presence(name, ids).astype(np.bool_)

    def scan(
        self, name: str, *, batch_rows: int | None = None, with_state: bool = False
    ) -> Iterator[tuple[Ids, NDArray[Any]]]:
        """Yields the stored rows in batches of ids and rows, in no fixed order, while training goes on.

        A row that is there throughout comes exactly once. Ids are int64, so one of 2**63 or more is
        negative. A batch has about `batch_rows`, or else about 16 MiB. With `with_state`, each row is
        as `pull_state` gives it.
        """
        if batch_rows is not None and batch_rows < 1:
            raise InvalidArgumentError(f"batch_rows is {batch_rows}; it must be 1 or more")
        return self._scan(name, WITH_STATE if with_state else WEIGHTS, batch_rows or 0)

    def _scan(
        self, name: str, content: int, batch_rows: int = 0
    ) -> Iterator[tuple[Ids, NDArray[Any]]]:
        cursor = _native.ScanCursor()
        while not cursor.done:
            ids, values = self._connection.scan_next(name, cursor, content, batch_rows)
            if len(ids):
                yield ids, values.reshape(len(ids), values.size // len(ids))

    def state_names(self, name: str) -> list[str]:
        """Returns the names of a tensor's arrays of optimizer state, as `torch.optim` has them."""
        return self._connection.state_names(name)

    def pull_state(self, name: str, ids: Any = None) -> NDArray[Any]:
        """Returns the weights, then each array of optimizer state: all flat, or in one row for each id."""
        state: NDArray[Any] = self._connection.pull_state(
            {name: None if ids is None else (ids, None)}
        )[0][name]
        return state

    def assign_state(self, name: str, state: Any, step: int, *, ids: Any = None) -> None:
        """Sets what `pull_state` returns, and the step count, which all rows of a table share."""
        if step < 0:
            raise InvalidArgumentError(f"step is {step}; it must be 0 or more")
        self._connection.assign_state({name: state if ids is None else (ids, state)}, step)
