"""Keeps two runs from training the same tensors, and has a run's ranks start in order."""

import json
import os
import random
import re
import time
from typing import Any

from ._client import Client, rejoins
from ._errors import AlreadyExistsError, DeadlineExceededError, Error

# How long a rank waits for rank 0, as a first round does for the last trainer.
GATHER_SECONDS = 60
_POLL_SECONDS = 0.02
_READERS_SECONDS = 600


def _launch() -> str:
    """The same in the ranks of one launch, and different in those of another that is alive."""
    rendezvous = (os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT"))
    return os.environ.get("PARAMD_RUN") or ":".join(rendezvous)


class Attendance:
    """Says to the leader that this process trains some tensors, until `leave`.

    `phase` counts the optimizers that the process has had for them before. `share` allows other runs.
    """

    def __init__(
        self, client: Client, tensors: list[str], share: bool = False, phase: int = 0
    ) -> None:
        self._client, self._tensors, self._share, self._phase = client, tensors, share, phase
        self._id = random.SystemRandom().getrandbits(64)
        self._ready = False
        # Since the last step: the loads that it has sent, and how many it has stopped reading for.
        self._loads = self._stops = 0
        self._launch = f"{_launch()}/{client.trainers or 1}"
        # Of each other attendee: its age when it had last called, as first seen from here.
        self._first_seen: dict[str, float] = {}

    def _call(self) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Returns this attendee and the others. One is `alive` if it has called since it was first seen."""
        run = f"{self._launch}#{self._phase}#{self._stops}"
        listed = [
            json.loads(text)
            for text in self._client._connection.attend(self._id, run, self._tensors, self._ready)
        ]
        own = next(attendee for attendee in listed if int(attendee["id"]) == self._id)
        others = [attendee for attendee in listed if attendee is not own]
        for other in others:
            last_call = other["age_seconds"] - other["silent_seconds"]
            other["alive"] = last_call > self._first_seen.setdefault(other["id"], last_call) + 1e-6
            parts = re.fullmatch(r"(.*)#(\d+)#(\d+)", other["run"]) or (None, other["run"], 0, 0)
            other |= {"launch": parts[1], "phase": int(parts[2]), "stops": int(parts[3])}
        return own, others

    def _is_rival(self, other: dict[str, Any]) -> bool:
        return bool(other["rank"] == (self._client.rank or 0) or other["launch"] != self._launch)

    def enter(self) -> bool:
        """Returns whether the run is under way, so that this process must take the tensors as they are.

        A process that has been killed is listed for two more seconds, so it waits to see who is alive.
        """
        try:
            while True:
                own, others = self._call()
                # Of two that start at once, the later gives way.
                rivals = [
                    other
                    for other in others
                    if not self._share
                    and self._is_rival(other)
                    and (other["ready"] or other["age_seconds"] > own["age_seconds"])
                ]
                for rival in rivals:
                    if rival["alive"]:
                        raise AlreadyExistsError(
                            f"another run is training {self._tensors[0]!r} in job {self._client.job!r}: "
                            f"process {rival['name']}. Give each run a job of its own, with "
                            "paramd.Client(job=...) or PARAMD_JOB, or give a second model's optimizer a "
                            "prefix. If an earlier optimizer is done, close it. To train one model "
                            "together, give the later optimizer share=True"
                        )
                ready = [other for other in others if self._is_ready(other)]
                if not rivals and (
                    rejoins() or not ready or any(other["alive"] for other in ready)
                ):
                    return rejoins() or bool(ready)
                time.sleep(_POLL_SECONDS)
        except BaseException:
            self.leave()
            raise

    def _is_ready(self, other: dict[str, Any]) -> bool:
        return bool(other["ready"] and (self._share or other["phase"] >= self._phase))

    def await_ready(self, seconds: float = GATHER_SECONDS) -> None:
        """Waits until another rank has prepared the tensors, or the time is up."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not any(map(self._is_ready, self._call()[1])):
            time.sleep(_POLL_SECONDS)

    def announce_ready(self) -> None:
        self._ready = True
        self._call()

    def flush(self, waits: bool) -> None:
        """Says that this rank has stopped reading. Before a load it `waits` until the others have too."""
        if not waits and self._stops > self._loads:
            return
        self._stops = self._loads + 1
        deadline = time.monotonic() + _READERS_SECONDS
        while (others := self._call()[1]) and waits and (readers := self._readers(others)):
            if time.monotonic() > deadline:
                raise DeadlineExceededError(
                    f"a loaded table or optimizer state waits for rank {readers[0]}, which may still "
                    "be reading the old one. Have every rank call client.flush() after the load"
                )
            time.sleep(_POLL_SECONDS)
        self._loads += waits

    def _readers(self, others: list[dict[str, Any]]) -> list[int]:
        """Returns the ranks that have neither flushed nor paused, and do not wait in a round."""
        seated = [
            trainer
            for trainer in self._client.status()[0].get("trainers", [])
            if trainer.get("state") in ("JOINING", "MEMBER", "PAUSED")
        ]
        # Members lag only while others wait in a round.
        round_is_open = any(int(trainer.get("lag", 0)) for trainer in seated)
        stopped = {
            trainer.get("rank", 0)
            for trainer in seated
            if trainer["state"] != "MEMBER" or (round_is_open and not int(trainer.get("lag", 0)))
        }
        return [
            other["rank"]
            for other in others
            if other["stops"] < self._stops and other["rank"] not in stopped
        ]

    def note_step(self) -> None:
        if self._stops:
            self._loads = self._stops = 0
            self._call()

    def leave(self) -> None:
        try:
            if self._client._usable:
                self._client._connection.leave(self._id)
        except Error:
            pass  # It lapses by itself.
