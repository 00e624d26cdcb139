"""A checkpoint that refers to a named snapshot, for tables that are too large for a `state_dict`."""

import time
from collections.abc import Callable
from typing import Any

from ._client import Client
from ._errors import NotFoundError, UnsupportedError
from ._torch_model import ModelLink

_RESTORE_SECONDS = 600


def save(client: Client, name: str, groups: list[dict[str, Any]]) -> dict[str, Any]:
    snapshot = client.save_snapshot(name, replace=True)
    settings = [{key: value for key, value in entry.items() if key != "params"} for entry in groups]
    return {
        "snapshot": name,
        "time": snapshot.time.isoformat(),
        "state": {},
        "param_groups": settings,
    }


def restore(
    checkpoint: dict[str, Any],
    link: ModelLink,
    prefix: str,
    holder: str,
    await_other_ranks: Callable[[], None],
) -> None:
    """Rank 0 restores the snapshot, and the others wait until it has replaced the tensor `holder`."""
    client, name = link.client, checkpoint["snapshot"]
    if (name, checkpoint["time"]) not in (
        (found.name, found.time.isoformat()) for found in client.list_snapshots()
    ):
        raise NotFoundError(
            f"the checkpoint refers to the snapshot {name!r} of {checkpoint['time']}, which job "
            f"{client.job!r} does not have. If it is in another job or cluster, use copy_snapshot "
            "there and restore_from here"
        )
    before = client.describe(holder).origin
    await_other_ranks()
    if client.rank and link.shared:
        deadline = time.monotonic() + _RESTORE_SECONDS
        while client.describe(holder).origin == before:
            if time.monotonic() > deadline:
                raise UnsupportedError(
                    "only rank 0 restores a checkpoint, and it has not. Load it there too"
                )
            time.sleep(0.02)
    else:
        for part in dict.fromkeys([prefix, *(store.name for store in link.stores if prefix)]):
            client.restore(name, prefix=part)
