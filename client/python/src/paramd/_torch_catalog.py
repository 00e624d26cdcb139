"""What each tensor of a model is to be on the cluster."""

import time
from typing import Any

from ._client import Client
from ._config import Mode, Sync
from ._errors import AlreadyExistsError, DeadlineExceededError
from ._tensors import Alias, Parameter, Table, TensorInfo
from ._torch_groups import Group
from ._torch_model import ModelLink, real
from ._torch_run import GATHER_SECONDS
from ._torch_table import complete

# As under DistributedDataParallel, ranks wait for one that is alive, as while it evaluates, until the
# client's timeout.
_PATIENCE = {"idle_seconds": 1e6}


def is_sync(mode: Mode) -> bool:
    return mode.get("kind") == "SYNC"


def choose_mode(client: Client, given: Mode | None, found: TensorInfo | None, share: bool) -> Mode:
    if given is not None:
        return Mode(_PATIENCE | given) if is_sync(given) else given
    several = (client.trainers or 1) > 1
    if (
        found is not None
        and found.definition.get("optimizer")
        and (share or not several or found.mode)
    ):
        return found.mode
    return Mode() if client.trainers is None else Mode(_PATIENCE | Sync())


def _rule(optimizer: dict[str, Any]) -> set[str]:
    return {
        "adam" if name == "adamw" else name
        for name, value in optimizer.items()
        if isinstance(value, dict) and not name.endswith("schedule")
    }


class Catalog:
    """Creates and alters the tensors of a model, so that the cluster has them as its groups describe."""

    def __init__(self, link: ModelLink, mode: Mode) -> None:
        self._link, self._client, self._mode = link, link.client, mode
        self.tables: dict[str, Table] = {}
        """As their modules define them."""
        self.refresh()

    def refresh(self) -> None:
        self.existing = {info.name: info for info in self._client.list()}

    def mode_of(self, group: Group) -> Mode:
        own = None if group.table is None else self.tables[group.names[0]].mode
        return self._mode if own is None else choose_mode(self._client, own, None, False)

    def _wanted(self, groups: list[Group]) -> dict[str, Parameter | Table]:
        wanted: dict[str, Parameter | Table] = {
            slot.name: Parameter(slot.name, real(slot.tensor.detach())) for slot in self._link.slots
        }
        for group in groups:
            for name in group.names:
                tensor = wanted[name] = wanted.get(name) or Table(**vars(self.tables[name]))
                tensor.optimizer, tensor.mode = group.config, self.mode_of(group)
        return wanted

    def _changes(self, groups: list[Group]) -> dict[str, dict[str, Any]]:
        """Returns how each tensor that exists differs. It raises if no alteration could mend that."""
        own = {name for group in groups for name in group.names}
        changes = {}
        for name, tensor in self._wanted(groups).items():
            if name not in self.existing:
                continue
            found, wanted = self.existing[name].definition, complete(tensor)
            if any(
                found.get(field) != wanted.get(field)
                for field in ("type", "shape", "dim", "shares")
            ):
                info = self.existing[name]
                tie = f" tied to {found['shares']}" if found.get("shares") else ""
                raise AlreadyExistsError(
                    f"job {self._client.job!r} has another {name!r} than this model: {info.dtype} "
                    f"{list(info.shape or ['*', info.dim])}{tie}. "
                    "Nothing has changed. Use another job, or give the optimizer a prefix"
                )
            fields = ["optimizer", "mode"] if name in own else []
            if isinstance(tensor, Table):
                fields += ["expire_after", *["init"] * (tensor.init is not None)]
            if differing := {
                field: wanted.get(field, {})
                for field in fields
                if found.get(field, {}) != wanted.get(field, {})
            }:
                changes[name] = differing
        return changes

    def check_same(self, groups: list[Group], settings_too: bool) -> None:
        """For a process that joins others, and so must change nothing."""
        for name, differing in self._changes(groups).items():
            if settings_too:
                raise AlreadyExistsError(
                    f"other processes are training {name!r} with another {next(iter(differing))}. "
                    "Give all the same, or use another job"
                )

    def match(self, groups: list[Group]) -> list[str]:
        """Returns the names of the tensors that have had another kind of optimizer."""
        changes = self._changes(groups)
        wanted = self._wanted(groups)
        new: list[Parameter | Table | Alias] = [
            tensor for name, tensor in wanted.items() if name not in self.existing
        ]
        for slot in self._link.slots:
            for alias in slot.names[1:]:
                found = self.existing.get(alias)
                # An import has a copy of tied weights under each name.
                if found is not None and not found.definition.get("shares") and found.step == 0:
                    self._client.remove(alias)
                    found = None
                new += [Alias(alias, wanted[slot.name])] * (
                    found is None or found.definition.get("shares") != slot.name
                )
        self._client._alter(changes)
        if new:
            self._client.create_all(new)
        return [
            name
            for name, differing in changes.items()
            if "optimizer" in differing
            and _rule(differing["optimizer"])
            != _rule(self.existing[name].definition.get("optimizer", {}))
        ]

    def await_existing(self, seconds: float = GATHER_SECONDS) -> None:
        """For a rank other than 0, whose own first values must not win."""
        deadline = time.monotonic() + seconds
        self.refresh()
        while missing := [slot.name for slot in self._link.slots if slot.name not in self.existing]:
            if time.monotonic() >= deadline:
                raise DeadlineExceededError(
                    f"rank 0 has not created {missing[0]!r} in job {self._client.job!r}. Start it, "
                    "with the same model"
                )
            time.sleep(0.02)
            self.refresh()
