"""Where a run stands: its steps, each rank's record, and its schedulers. It is saved with every step."""

import dataclasses
import json
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ._client import Client

_PLATEAU_FIELDS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


@dataclasses.dataclass
class Schedule:
    """How far one scheduler has got.

    Attributes:
        count: its steps.
        at: the optimizer's steps at the last of them.
        period: the optimizer's steps between its last two, or 0 if it keeps no pace.
        arguments: of its last step.
        state: of a ReduceLROnPlateau, which cannot be replayed.
    """

    count: int = 0
    at: int = 0
    period: int = 0
    arguments: list[float] = dataclasses.field(default_factory=list)
    state: list[float] = dataclasses.field(default_factory=list)


class Position:
    """It is kept as the JSON list of `steps`, `record` and `facts`, under each rank, with one tensor.

    Attributes:
        facts: "era" rises whenever the run goes back or starts afresh, which outdates the records of
            ranks that have left. "job" and "ranks" tell who wrote the record, "model" and "versions"
            describe the model, "rates" has those that were set by hand, and "schedules" each Schedule.
    """

    def __init__(self, client: Client, holder: str) -> None:
        self._client, self.holder = client, holder
        self.steps = 0
        self.record: Any = None
        self.facts: dict[str, Any] = {}
        # The steps in this rank's own record, as last read.
        self.own_steps: int | None = None
        # A scheduler has its optimizer, which must be free to go.
        self._schedulers: list[tuple[weakref.ref[LRScheduler], Schedule]] = []
        self._replaying = False
        self._described: dict[str, Any] | None = None
        self.describe: Callable[[], dict[str, Any]] = dict
        """Returns the facts that the optimizer adds."""

    def read(self, in_sync: bool) -> bool:
        """Takes on the cluster's position. Returns whether it has one."""
        saved = {
            rank: [*json.loads(text), {}][:3]
            for rank, text in sorted(self._client._connection.records(self.holder).items())
        }
        if not saved:
            self.steps, self.record = (
                self._client.describe(self.holder).step if in_sync else 0,
                None,
            )
            return False
        steps, record, self.facts = max(
            saved.values(),
            key=lambda own: (own[2].get("era", 0), own[0], own[2].get("schedules", [])),
        )
        own = saved.get(self._client.rank or 0)
        if own is not None and own[2].get("era", 0) != self.facts.get("era", 0):
            own = None
        self.own_steps = None if own is None else own[0]
        self.steps = steps if in_sync or own is None else own[0]
        # A rank that is new to the run has no place of its own in the data, and takes that of the furthest.
        resized = any(
            entry[2].get("ranks") not in (None, self._client.trainers or 1)
            for entry in saved.values()
            if entry[0] == steps
        )
        self.record = record if resized else own and own[1]
        return True

    def start_era(self, steps: int = 0) -> None:
        self.facts = {"era": self.facts.get("era", 0) + 1, "versions": self.facts.get("versions")}
        self.steps, self.record = steps, None

    def encode(self, steps: int, record: Any) -> bytes:
        self._described = self.describe()
        facts = (
            self.facts
            | self._described
            | {"job": self._client.job, "ranks": self._client.trainers or 1}
        )
        if self._schedulers:
            facts["schedules"] = [dataclasses.astuple(schedule) for _, schedule in self._schedulers]
        return json.dumps([steps, record, facts], separators=(",", ":")).encode()

    def write(self) -> None:
        self._client._connection.set_record(self.holder, self.encode(self.steps, self.record))

    def write_changes(self) -> None:
        """Saves a rate that has been set since the last step."""
        if self._described not in (None, self.describe()):
            self.write()

    def _saved_schedule(self, index: int) -> Schedule:
        saved = self.facts.get("schedules", [])
        if index >= len(saved):
            # A scheduler that is new to a run under way is taken to step by batch.
            return Schedule(period=int(self.steps > 0))
        return Schedule(*saved[index])

    def resume(self, scheduler: LRScheduler, steps: int | None) -> None:
        if any(scheduler is known() for known, _ in self._schedulers):
            return
        saved = (
            self._saved_schedule(len(self._schedulers))
            if steps is None
            else Schedule(steps, self.steps)
        )
        schedule = Schedule()
        self._schedulers.append((weakref.ref(scheduler), schedule))
        self._watch(scheduler, schedule)
        self._advance(scheduler, schedule, saved)
        # One that steps by epoch may be about to get its step from the user's loop.
        self.catch_up(ends_of_epochs=False)

    def follow(self) -> None:
        """Brings the schedulers to where the run's have got, after a `read`."""
        for index, (known, schedule) in enumerate(self._schedulers):
            if (
                (scheduler := known()) is not None
                and index < len(self.facts.get("schedules", []))
                and (saved := self._saved_schedule(index)).count >= schedule.count
            ):
                self._advance(scheduler, schedule, saved)
        self.catch_up(ends_of_epochs=True)

    def _advance(self, scheduler: LRScheduler, schedule: Schedule, saved: Schedule) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            vars(scheduler).update(zip(_PLATEAU_FIELDS, saved.state, strict=False))
        else:
            self._replay(
                scheduler, 1 if saved.arguments else saved.count - schedule.count, saved.arguments
            )
        vars(schedule).update(vars(saved))

    def catch_up(self, ends_of_epochs: bool) -> None:
        """Takes the scheduler steps that are due by the pace that each has kept."""
        for known, schedule in self._schedulers:
            if (
                (scheduler := known()) is not None
                and schedule.period
                and not isinstance(scheduler, ReduceLROnPlateau)
                and not schedule.arguments
            ):
                waits = schedule.period > 1 and not ends_of_epochs
                due = max(self.steps - schedule.at - waits, 0) // schedule.period
                self._replay(scheduler, due, [])
                schedule.count += due
                schedule.at += due * schedule.period

    def _replay(self, scheduler: LRScheduler, steps: int, arguments: list[float]) -> None:
        self._replaying = True
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
                for _ in range(steps):
                    scheduler.step(*arguments)  # type: ignore[arg-type]
        finally:
            self._replaying = False

    def note_step(self) -> None:
        """The optimizer is about to step. A scheduler that has missed its turn keeps no pace."""
        for _, schedule in self._schedulers:
            if self.steps - schedule.at >= schedule.period:
                schedule.period = 0

    def _watch(self, scheduler: LRScheduler, schedule: Schedule) -> None:
        kind = type(scheduler)

        def step(own: LRScheduler, *arguments: Any, **named: Any) -> None:
            kind.step(own, *arguments, **named)
            if self._replaying:
                return
            foreseen = schedule.period == 1 == self.steps - schedule.at
            schedule.count, schedule.period, schedule.at = (
                schedule.count + 1,
                self.steps - schedule.at,
                self.steps,
            )
            if isinstance(own, ReduceLROnPlateau):
                schedule.state = [getattr(own, field) for field in _PLATEAU_FIELDS]
            else:
                schedule.arguments = [
                    float(given) for given in (*arguments, *named.values()) if given is not None
                ]
            # Otherwise the next optimizer step saves it soon enough.
            if not foreseen or schedule.state:
                self.write()

        # A wrapper on the instance would become part of its state_dict.
        scheduler.__class__ = type(kind.__name__, (kind,), {"step": step})
