"""The start of a run: which values count, the model's or the cluster's."""

import dataclasses
import hashlib
from typing import Literal

from ._client import rejoins
from ._errors import AlreadyExistsError, UnsupportedError
from ._torch_catalog import Catalog
from ._torch_groups import Group
from ._torch_model import ModelLink, Slot, checksums, real
from ._torch_position import Position
from ._torch_run import GATHER_SECONDS, Attendance

type Resume = bool | Literal["weights"] | None


def fingerprint(link: ModelLink) -> str:
    names = sorted(tensor.name for tensors in (link.slots, link.stores) for tensor in tensors)
    return hashlib.sha256("\0".join(names).encode()).hexdigest()[:16]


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
        f"job {link.client.job!r} has a model that only partly matches this one: {detail}. Nothing "
        "has changed. "
        "Use another job, or a prefix. To keep the weights that match and start the others "
        'afresh, give resume="weights"'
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
                f"job {link.client.job!r} has been trained for {position.steps} steps, and other "
                "weights were loaded into the model before its optimizer was created. Give the "
                "optimizer resume=False to start from the loaded weights, or resume=True to go on "
                "from the cluster's. To load the optimizer's state_dict as well also settles it"
            )
            return
    link.pull(slots)


@dataclasses.dataclass
class Start:
    """One process prepares the tensors, and the others follow it."""

    link: ModelLink
    catalog: Catalog
    groups: list[Group]
    position: Position
    resume: Resume
    share: bool

    def take_tensors(self, attendance: Attendance, under_way: bool, in_sync: bool) -> list[str]:
        """Returns the names of the tensors whose optimizer state is to start afresh."""
        client = self.link.client
        several = (client.trainers or 1) > 1
        self.link.shared = self.share or several
        follows = under_way or (several and bool(client.rank))
        if follows and not under_way and in_sync:
            attendance.await_ready()
        if follows and not self.share:
            self.catalog.await_existing(0 if under_way else GATHER_SECONDS)
        else:
            self.catalog.refresh()
        if self.position.holder in self.catalog.existing:
            self.position.read(in_sync)
        if not follows:
            return self._prepare()
        self._follow(in_sync)
        return []

    def _follow(self, in_sync: bool) -> None:
        link, position = self.link, self.position
        self.catalog.check_same(self.groups, settings_too=not rejoins() and (self.share or in_sync))
        if self.share:
            self.catalog.match(self.groups)
        for store in link.stores:
            store.drop_local()
        joins = self.share or rejoins()
        take_cluster_values(
            link, position, doubts=self.resume is None and not joins and position.steps > 0
        )
        if joins:
            link.client._log(
                f"joining job {link.client.job!r} at step {position.steps}, with the weights on the cluster"
            )

    def _prepare(self) -> list[str]:
        link, catalog, groups, position = self.link, self.catalog, self.groups, self.position
        client, resume, share = link.client, self.resume, self.share
        own = [name for group in groups for name in group.names]
        stores = [group.table.store for group in groups if group.table is not None]
        new_slots = [slot for slot in link.slots if slot.checksum is None]
        found = [slot for slot in new_slots if slot.name in catalog.existing]
        trained = [
            name for name in own if name in catalog.existing and catalog.existing[name].step > 0
        ]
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
                f"job {client.job!r} has trained {trained[0]!r} with another model. Nothing has "
                "changed. Use another job. "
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
