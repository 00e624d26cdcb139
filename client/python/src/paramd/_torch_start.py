"""The start of a run: which values count, the model's or the cluster's, and what each tensor is to be."""

import hashlib
import time
from typing import Any, Literal

from ._client import Client
from ._config import Mode, Sync
from ._errors import AlreadyExistsError, DeadlineExceededError, UnsupportedError
from ._tensors import Alias, Parameter, Table, TensorInfo
from ._torch_groups import Group
from ._torch_model import ModelLink, Slot, checksums, real
from ._torch_position import Position
from ._torch_run import GATHER_SECONDS
from ._torch_table import complete

type Resume = bool | Literal["weights"] | None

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


def fingerprint(link: ModelLink) -> str:
    names = sorted(tensor.name for tensors in (link.slots, link.stores) for tensor in tensors)
    return hashlib.sha256("\0".join(names).encode()).hexdigest()[:16]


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
                raise AlreadyExistsError(
                    f"job {self._client.job!r} has another {name!r} than this model: {info.dtype} {list(info.shape or ['*', info.dim])}"
                    f"{' tied to ' + found['shares'] if found.get('shares') else ''}. Nothing has changed. "
                    "Use another job, or give the optimizer a prefix"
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
                    f"other processes are training {name!r} with another {next(iter(differing))}. Give all the same, or use another job"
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
                    f"rank 0 has not created {missing[0]!r} in job {self._client.job!r}. Start it, with the same model"
                )
            time.sleep(0.02)
            self.refresh()


def _check_whole_match(
    link: ModelLink, catalog: Catalog, own: list[str], position: Position
) -> None:
    """Old layers and fresh ones must not mix unasked."""
    saved = position.facts.get("model")
    dense = [slot.name for slot in link.slots if slot.name in own]
    missing = [name for name in dense if name not in catalog.existing]
    if saved == fingerprint(link) or not (saved or 0 < len(missing) < len(dense)):
        return
    detail = f"it lacks {missing[0]!r}" if missing else "it was trained with other tensors"
    raise AlreadyExistsError(
        f"job {link.client.job!r} has a model that only partly matches this one: {detail}. Nothing has changed. "
        'Use another job, or a prefix. To keep the weights that match and start the others afresh, give resume="weights"'
    )


def least_version(slots: list[Slot]) -> int | None:
    """PyTorch counts each change of a tensor, so a load raises this above that of a newly built model."""
    return min((slot.tensor._version for slot in slots if not slot.is_buffer), default=None)


def take_cluster_values(link: ModelLink, position: Position, doubts: bool) -> None:
    """Pulls what the process has not had yet. If it `doubts`, it keeps weights that seem to have been loaded."""
    slots = [slot for slot in link.slots if slot.checksum is None]
    version, at_first_start = least_version(slots), position.facts.get("versions")
    if doubts and version is not None and at_first_start is not None and version > at_first_start:
        stored = link.stored_checksums(slots)
        if stored != checksums(slot.tensor for slot in slots):
            for slot, checksum in zip(slots, stored, strict=True):
                slot.checksum = checksum
            link.undecided = UnsupportedError(
                f"job {link.client.job!r} has been trained for {position.steps} steps, and other weights were loaded into the model before "
                "its optimizer was created. Give the optimizer resume=False to start from the loaded weights, or resume=True to go on "
                "from the cluster's. To load the optimizer's state_dict as well also settles it"
            )
            return
    link.pull(slots)


def start_run(
    link: ModelLink,
    catalog: Catalog,
    groups: list[Group],
    position: Position,
    resume: Resume,
    share: bool,
) -> list[str]:
    """What the first rank does. Returns the names of the tensors whose optimizer state is to start afresh."""
    client = link.client
    own = [name for group in groups for name in group.names]
    stores = [group.table.store for group in groups if group.table is not None]
    new_slots = [slot for slot in link.slots if slot.checksum is None]
    found = [slot for slot in new_slots if slot.name in catalog.existing]
    trained = [name for name in own if name in catalog.existing and catalog.existing[name].step > 0]
    # A new optimizer for the same model goes on with its weights, and starts its own state afresh.
    again = any(link.phases[name] for name in own)
    loaded = any(store.loaded and (trained or store.loaded_with_model) for store in link.stores)
    afresh = resume is False or (resume is None and (again or loaded))
    if resume in (None, True) and not (afresh or share):
        _check_whole_match(link, catalog, own, position)
    if (
        trained
        and position.holder not in catalog.existing
        and not (afresh or share or resume == "weights")
    ):
        raise AlreadyExistsError(
            f"job {client.job!r} has trained {trained[0]!r} with another model. Nothing has changed. Use another job. "
            'To start the rest afresh beside it, give resume="weights"'
        )
    version = least_version(new_slots)
    restarted = catalog.match(groups)
    for store in link.stores:
        keeps_rows = store.name in trained or (
            store not in stores and catalog.existing[store.name].step > 0
        )
        if store.local is not None and (afresh or not store.first_values or not keeps_rows):
            store.send()
        elif afresh and not again and store.name in trained and not store.loaded:
            store.delete_all()
        store.drop_local()
    if afresh:
        if found:
            client.assign({slot.name: real(slot.tensor.detach()) for slot in found})
        link.note_values(new_slots)
    else:
        take_cluster_values(link, position, doubts=resume is None)
    warm = resume == "weights" or position.facts.get("job", client.job) != client.job
    if afresh or warm or not (position.steps or trained):
        position.start_era()
        position.facts["versions"] = version
        position.write()
    if not afresh and link.undecided is None and (found or trained):
        client._log(
            f"resuming job {client.job!r} at step {position.steps}, from the weights on the cluster"
            if position.steps or (trained and not warm)
            else f"starting at step 0 from the weights that job {client.job!r} has on the cluster"
        )
    return [name for name in own if name in trained and (afresh or name in restarted)]
