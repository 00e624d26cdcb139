"""One step of a model on the cluster, in which several ranks behave as under DistributedDataParallel."""

from typing import Any

from torch import Tensor

from ._client import rejoins
from ._config import OptimizerConfig
from ._errors import UnsupportedError
from ._tensors import StaleGradient
from ._torch_catalog import Catalog, is_sync
from ._torch_gradients import (
    Gradient,
    GradientGuard,
    gradient_of,
    norm_of,
    tell_scaler_of_overflow,
    values_of,
    with_all_rows,
)
from ._torch_groups import Group, check_cycle
from ._torch_model import ModelLink, Slot, real
from ._torch_position import Position
from ._torch_run import Attendance
from ._torch_start import fingerprint
from ._torch_state import ClusterState

type Entries = list[dict[str, Any]]


class Stepper:
    """A step has up to three parts: a probe, the edits, and the push.

    A probe is a round that takes no step. It lets a rank join before it reads the run's position, finds
    the norm of the mean gradient, and passes a GradScaler's overflow on to the others.
    """

    def __init__(
        self,
        link: ModelLink,
        catalog: Catalog,
        position: Position,
        state: ClusterState,
        attendance: Attendance,
        groups: list[Group],
        entries: Entries,
        share: bool,
        clip_norm: float | None,
        local_gradients: bool,
    ) -> None:
        self.client, self._attendance = link.client, attendance
        self._link, self._catalog, self._position, self._state = link, catalog, position, state
        self._groups, self._entries, self._clip_norm = groups, entries, clip_norm
        self._model = fingerprint(link)
        position.describe = self._describe
        self._mode = catalog.mode_of(
            next(group for group in groups if position.holder in group.names)
        )
        self.in_sync = is_sync(self._mode)
        several = share or (self.client.trainers or 1) > 1
        self._probes = several and self.in_sync and not self._mode.get("quorum")
        self._guard = GradientGuard() if several and self.in_sync and not local_gradients else None
        if (
            clip_norm
            and several
            and self.in_sync
            and not (self._probes and all(is_sync(catalog.mode_of(group)) for group in groups))
        ):
            raise UnsupportedError(
                "clip_norm is of the mean of all ranks, so every tensor must be in Sync without a "
                "quorum. Or give the optimizer config its own clip_norm, which clips each rank's "
                "gradient of each tensor"
            )
        # Rounds may have gone on without this rank, or its schedulers may have yet to catch up.
        self._behind = True
        self._pauses = 0
        self._has_stepped = False

    def begin(self) -> None:
        """Is called when the groups have changed, or the cluster's tensors have been taken anew."""
        self._behind = True
        self._link.claim, self._link.await_readers = self._claim, self._await_readers
        if self._write not in self.client._writers:
            self.client._writers.append(self._write)
        for slot in (slot for group in self._groups for slot in group.slots):
            if self._guard:
                self._guard.watch(slot.tensor)

    def _describe(self) -> dict[str, Any]:
        rates = [
            [index, group.config.arguments["lr"], rate]
            for index, (entry, group) in enumerate(zip(self._entries, self._groups, strict=False))
            if "initial_lr" not in entry and (rate := group.rate(entry)) is not None
        ]
        return {"model": self._model, "rates": rates}

    def _write(self) -> None:
        if self._link.undecided is None:
            self.send_changes()
            self._position.write_changes()

    def end(self) -> None:
        """Sends the last changes, and then leaves the tensors."""
        try:
            if self._write in self.client._writers:
                self.client._writers.remove(self._write)
                if self.client._usable and self._link.undecided is None:
                    self._await_readers()
                    self._write()
        finally:
            if self._guard:
                self._guard.remove()
            if self._link.claim == self._claim:
                self._link.claim, self._link.await_readers = lambda _: None, lambda: None
            for store in self._link.stores:
                store.attended = False
            self._attendance.leave()

    def _claim(self, names: list[str]) -> list[str] | None:
        if not self.in_sync:
            return None
        return self.client._connection.claim_edits(
            self._position.holder, names, self._position.steps
        )

    def _stepping(self) -> list[tuple[Group, str, Tensor]]:
        """Frozen parameters are left out, but for the one that keeps the records."""
        return [
            (group, name, parameter)
            for group, entry in zip(self._groups, self._entries, strict=True)
            for name, parameter in zip(group.names, group.parameters_in(entry), strict=True)
            if parameter.requires_grad
            or parameter.grad is not None
            or name == self._position.holder
        ]

    def _probe(
        self, gradients: dict[str, Gradient], samples: int = 1, veto: bool = False
    ) -> tuple[bool, float, bool]:
        """Returns whether this rank has joined, the norm, and whether any rank has a veto."""
        _, joined, squared_norm, vetoed = self.client._connection.step(
            gradients, {}, {}, {}, samples, None, True, veto
        )
        return joined, squared_norm**0.5, vetoed

    def await_other_ranks(self) -> None:
        if self._probes:
            self._probe({self._position.holder: None})

    def _await_readers(self) -> None:
        """All ranks read one copy of the rows and the state, so a load waits for those that lag."""
        if not self._probes:
            return
        loads = bool(self._link.loaded_stores() or self._state.changed())
        self._attendance.flush(waits=loads)
        if loads and self._has_stepped and self._pauses != self.client._pauses:
            self._catch_up()

    def _alter(self) -> None:
        replaced = self._state.changed()
        changes: dict[str, dict[str, Any]] = {}
        configs = [
            group.changed_config(entry, self._position.steps > 0 and not replaced)
            for group, entry in zip(self._groups, self._entries, strict=True)
        ]
        for group, config in zip(self._groups, configs, strict=True):
            changes |= {name: {"optimizer": config} for name in group.names if config is not None}
        self.client._alter(changes)
        for group, config in zip(self._groups, configs, strict=True):
            if config is not None:
                group.settle(config)

    def _send(self, edited: list[Slot], behind: bool = False) -> None:
        states = self._state.changed()
        own = self._link.send(edited, states, behind)
        for name, parameter in states.items():
            self._state.write(parameter) if name in own else self._state.note_written(parameter)

    def send_changes(self) -> None:
        """Between two steps: gives the cluster the settings, the edits and the state that it lacks."""
        self._alter()
        self._send(self._link.edited())

    def _catch_up(self) -> bool:
        """Takes on the run's position. Returns whether this rank's last life has sent this very batch."""
        position = self._position
        steps, record, own_steps, era = (
            position.steps,
            position.record,
            position.own_steps,
            position.facts.get("era", 0),
        )
        facts = position.facts
        if self._link.shared and self.in_sync:
            position.read(in_sync=True)
            if position.facts.get("era", 0) < era:
                # A load has begun an era that has yet to be saved.
                position.steps, position.record, position.facts = steps, record, facts
        if position.steps != steps and (self._link.loaded_stores() or self._state.changed()):
            raise UnsupportedError(
                "a checkpoint has been loaded here, but the other ranks have taken "
                f"{position.steps - steps} steps since, which it would erase. Load it on all ranks "
                "between the same two steps, or call optimizer.pull() to go on without it"
            )
        position.follow()
        return rejoins() and not self._has_stepped and position.own_steps != own_steps

    def _gradients(
        self,
        stepping: list[tuple[Group, str, Tensor]],
        scale: Tensor | None,
        overflow: Tensor | None,
    ) -> dict[str, Gradient]:
        # The first tensor of a push keeps its record.
        gradients: dict[str, Gradient] = {self._position.holder: None}
        for _, name, parameter in stepping:
            if self._guard:
                self._guard.check(parameter, name, allowed=int(overflow is not None))
            gradient = gradients[name] = None if overflow else gradient_of(parameter)
            if gradient is not None and scale is not None:
                values_of(gradient).div_(scale.to(parameter.device))
        return gradients

    def step(
        self,
        dense: OptimizerConfig,
        record: Any,
        samples: int,
        scale: Tensor | None,
        overflow: Tensor | None,
    ) -> float | None:
        """`scale` and `overflow` are a GradScaler's. Returns the gradient's norm, if it is clipped."""
        link, position = self._link, self._position
        self._attendance.note_step()
        check_cycle(self._groups, self._entries, dense)
        stepping = self._stepping()
        gradients = self._gradients(stepping, scale, overflow)
        present = [values_of(gradient) for gradient in gradients.values() if gradient is not None]
        self._alter()
        edited = link.edited()
        self._behind |= self._pauses != self.client._pauses
        self._pauses = self.client._pauses

        norm = norm_of(present) if self._clip_norm and not self._probes else None
        joined = False
        # A load must also wait until no other rank is reading the rows that it replaces.
        if self._probes and (
            self._behind
            or self._clip_norm
            or overflow is not None
            or link.loaded_stores()
            or self._state.changed()
        ):
            probed = {
                name: gradients[name] if self._clip_norm else None
                for group, name, _ in stepping
                if is_sync(self._catalog.mode_of(group))
            }
            joined, measured, vetoed = self._probe(probed, samples, veto=bool(overflow))
            norm = measured if self._clip_norm else None
            if vetoed:
                tell_scaler_of_overflow()
                gradients, present = dict.fromkeys(gradients), []
        if (self._behind or joined) and self._catch_up():
            link.pull(link.slots)
            self._has_stepped = True
            return None
        self._send(edited, behind=joined)
        if self._clip_norm and norm is not None and (factor := self._clip_norm / (norm + 1e-6)) < 1:
            for values in present:
                values.mul_(factor)

        position.note_step()
        joined = self._push(gradients, position.encode(position.steps + 1, record), samples)
        position.steps, position.record = position.steps + 1, record
        self._behind, self._has_stepped = joined and link.shared, True
        if self._behind and self.in_sync:
            position.read(in_sync=True)
        return norm

    def _push(self, gradients: dict[str, Gradient], record: bytes, samples: int) -> bool:
        """Returns whether this rank was no member of the round before."""
        rates: dict[str, float] = {}
        momenta: dict[str, float] = {}
        # As under DistributedDataParallel, the other ranks take the buffers of rank 0.
        pulled = (
            [slot for slot in self._link.slots if slot.is_buffer]
            if self.client.rank and self.in_sync
            else []
        )
        for group, entry in zip(self._groups, self._entries, strict=True):
            names = [name for name in group.names if name in gradients]
            if (rate := group.rate(entry)) is not None:
                rates |= dict.fromkeys(names, rate)
            if (momentum := group.momentum(entry)) is not None:
                momenta |= dict.fromkeys(names, momentum)
            pulled += [slot for slot in group.slots if slot.name in gradients]
            if (
                group.table is not None
                and group.moves_all_rows
                and isinstance(gradient := gradients.get(group.names[0]), tuple)
            ):
                gradients[group.names[0]] = with_all_rows(
                    group.table, gradient, decays=bool(entry.get("weight_decay"))
                )
        out = {slot.name: real(slot.tensor.detach()) for slot in pulled}
        try:
            stale, joined, _, _ = self.client._connection.step(
                gradients, out, rates, momenta, samples, record, False, False
            )
        finally:
            # Whatever a failed call has written into them is no edit.
            self._link.note_values(pulled)
            self._state.forget()
            for store in self._link.stores:
                store.note_step()
        self.client.stale = [StaleGradient(*gradient) for gradient in stale]
        return joined
