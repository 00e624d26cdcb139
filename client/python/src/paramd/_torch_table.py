"""A table as the modules that name it see it: on the cluster, or for now in this process."""

import json
import logging
import weakref
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from . import _native, _tables
from ._client import Client
from ._errors import AlreadyExistsError, DataLossError, NotFoundError, UnsupportedError
from ._future import Future
from ._tables import Ids
from ._tensors import Table
from ._torch_run import Attendance

logger = logging.getLogger("paramd")


class Rows(NamedTuple):
    """All stored rows of a table, in the order of their ids."""

    ids: Ids
    values: NDArray[Any]

    @classmethod
    def sorted(cls, ids: Ids, values: NDArray[Any]) -> Self:
        order = np.argsort(ids, kind="stable")
        return cls(ids[order], values[order])

    def find(self, ids: Ids) -> tuple[NDArray[np.intp], NDArray[np.bool_]]:
        """Returns the place of each id, and whether it has one."""
        places = np.searchsorted(self.ids, ids)
        found = places < len(self.ids)
        found[found] = self.ids[places[found]] == ids[found]
        return places, found

    def checksum(self) -> list[int]:
        return _native.checksums([self.ids, np.ascontiguousarray(self.values)])


def complete(definition: Any) -> dict[str, Any]:
    """Returns the definition of a `Parameter` or a `Table`, as the cluster would keep it."""
    completed: dict[str, Any] = json.loads(_native.complete_definition(definition._native()[0]))
    return completed


class TableStore:
    """The rows of one table. All modules of a client that name the table share one store.

    Attributes:
        client: None in a copy, which has all its rows in `local`.
        local: rows that this process reads in place of the cluster's. They have been loaded, and go to
            the cluster with `send`, once it is safe for the other ranks.
        first_values: `local` is to be dropped if the run resumes.
        max_state_bytes: the most that is read into a checkpoint.
    """

    _shared: "weakref.WeakKeyDictionary[Client, weakref.WeakValueDictionary[str, TableStore]]" = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, client: Client | None, definition: dict[str, Any]) -> None:
        self.client = client
        self.definition = definition
        self.name: str = definition["name"]
        self.dim: int = definition["dim"]
        self.local: Rows | None = None
        self.first_values = False
        # It has been loaded, and no optimizer has taken note of that yet.
        self.loaded = False
        self.loaded_with_model = False
        # An optimizer of this process has it, and so has seen to it that no other run does.
        self.attended = False
        self.shared = False
        self.max_state_bytes = 2 << 30
        self.weight: weakref.ref[Any] | None = None
        self._saved_checksum: list[int] | None = None
        self._prefetched: list[tuple[Ids, Future[Any]]] = []

    @classmethod
    def attach(cls, client: Client, table: Table) -> "TableStore":
        """Creates the table, or takes it as it is. Only an optimizer may alter it, once it is the only run."""
        wanted = complete(table)
        try:
            found = client.describe(table.name).definition
        except NotFoundError:
            client.create_all([table])
            found = wanted
        fixed = ["type", "dim", "shares", *["admit_after"] * (table.optimizer is not None)]
        for field in fixed:
            if found.get(field) != wanted.get(field):
                raise AlreadyExistsError(
                    f"{table.name!r} exists with the {field} {found.get(field)!r}, and not "
                    f"{wanted.get(field)!r}. Nothing has changed. Use another name, or another job"
                )
        store = cls._shared.setdefault(client, weakref.WeakValueDictionary()).setdefault(
            table.name, cls(client, found)
        )
        store.definition = found
        return store

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy has the rows, and is independent of the cluster."""
        return TableStore, (None, self.definition), {"local": self.read()}

    def initial_rows(self, ids: Any) -> NDArray[Any]:
        return _native.initial_rows(json.dumps(self.definition), ids)

    def prefetch(self, ids: Ids) -> None:
        if self.client is None or self.local is not None:
            return
        future = self.client.pull_async(self.name, ids)
        future._observed = True  # If it fails, the call that needs the rows tries again.
        self._prefetched = [*self._prefetched[-7:], (ids, future)]

    def pull(self, ids: Ids) -> NDArray[Any]:
        """Returns a new array with the row of each of the distinct ids."""
        if self.local is not None:
            places, found = self.local.find(ids)
            rows = np.empty((len(ids), self.dim), self.local.values.dtype)
            rows[found], rows[~found] = (
                self.local.values[places[found]],
                self.initial_rows(ids[~found]),
            )
            return rows
        assert self.client is not None
        try:
            for index, (prefetched, future) in enumerate(self._prefetched):
                if np.array_equal(prefetched, ids):
                    del self._prefetched[: index + 1]
                    return np.asarray(future.result())
            return np.asarray(self.client.pull(self.name, ids))
        except DataLossError as error:
            logger.warning("training goes on with the cluster's weights: %s", error)
            return np.asarray(self.client.pull(self.name, ids))

    def count(self) -> int:
        if self.local is not None or self.client is None:
            return len(self.local.ids) if self.local else 0
        return self.client.describe(self.name).rows

    def is_too_large(self) -> bool:
        return (
            self.client is not None and self.client.describe(self.name).bytes > self.max_state_bytes
        )

    def scan(self, with_state: bool) -> Rows:
        """Reads the cluster's rows."""
        assert self.client is not None
        if self.is_too_large():
            raise UnsupportedError(
                f"the table {self.name!r} takes more than its max_state_bytes of {self.max_state_bytes:,}, "
                "and is not copied into this process. Save `optimizer.checkpoint(name)` instead, which "
                "refers to a snapshot on the cluster. `optimizer.load_state_dict` restores that"
            )
        none = np.empty(0, np.int64)
        empty = self.client.pull_state(self.name, none) if with_state else self.initial_rows(none)
        ids, values = zip(
            (none, empty), *self.client.scan(self.name, with_state=with_state), strict=True
        )
        return Rows.sorted(np.concatenate(ids), np.concatenate(values))

    def read(self) -> Rows:
        """Returns a copy of the rows, as this process sees them."""
        if self.local is not None:
            return Rows(self.local.ids.copy(), self.local.values.copy())
        rows = self.scan(with_state=False)
        self._saved_checksum = rows.checksum()
        return rows

    def load(self, rows: Rows, first_values: bool = False) -> None:
        """Replaces all rows. The optimizer state of those that stay is kept, as in PyTorch."""
        self._prefetched = []
        if self.client is None:
            self.local = rows
            return
        # To swap other rows in and these back must not erase the steps that others took meanwhile.
        if self.local is not None and rows.checksum() == self._saved_checksum:
            self.local = None
            return
        alone = (self.client.trainers or 1) == 1 and not self.shared
        at_once = alone and not (first_values and self.client.describe(self.name).step > 0)
        self.local, self.first_values = rows, first_values
        self.loaded |= not first_values
        if at_once:
            self._send_if_only_run()
        elif not (self.attended or first_values or self.client.rank):
            self.client._writers.append(self._send_if_still_unattended)

    def _send_if_only_run(self) -> None:
        assert self.client is not None
        if self.attended:
            return self.send()
        attendance = Attendance(self.client, [self.name])
        try:
            attendance.enter()
            self.send()
        except AlreadyExistsError:
            self.drop_local()
            self.loaded = False
            raise
        finally:
            attendance.leave()

    def _send_if_still_unattended(self) -> None:
        """Among several ranks an optimizer sends the rows. Without one, rank 0 does before a snapshot."""
        assert self.client is not None
        self.client._writers.remove(self._send_if_still_unattended)
        if self.local is not None and not self.attended:
            self._send_if_only_run()

    def send(self) -> None:
        """Gives the cluster the rows in `local`. It can be repeated after a failure."""
        assert self.client is not None and self.local is not None
        if self.client.describe(self.name).lost:
            self.client.accept_loss(self.name)
        self.delete_all(but=self.local)
        self.client.assign(self.name, self.local.values, ids=self.local.ids)
        self.drop_local()

    def delete_all(self, but: Rows | None = None) -> None:
        assert self.client is not None
        for ids, _ in self.client._scan(self.name, _tables.IDS_ONLY):
            self.client.delete(self.name, ids if but is None else ids[~but.find(ids)[1]])

    def drop_local(self) -> None:
        """From now on the cluster's rows count, and they may differ from any that were read before."""
        self.local, self.first_values = None, False
        self.note_step()

    def note_step(self) -> None:
        self._saved_checksum = None
