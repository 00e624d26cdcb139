"""What operators do, and what a trainer needs to checkpoint."""

import json
import os
from collections.abc import Callable
from typing import Any

from . import _native
from ._config import OptimizerConfig
from ._tensors import Snapshot, to_json

type Path = str | os.PathLike[str]


def verify_directory(directory: Path) -> Snapshot:
    """Reads every byte of a snapshot's copy. It needs no cluster."""
    return Snapshot._parse(_native.verify_directory(os.fspath(directory)))


class Admin:
    """The methods of Client that paramctl also has. All act on the client's job."""

    _connection: _native.Connection
    _writers: list[Callable[[], None]]
    """Each sends what a model of paramd.torch has changed, and the cluster has yet to hear of."""

    def _send_edits(self) -> None:
        for write in list(self._writers):
            write()

    def status(self) -> list[dict[str, Any]]:
        """Returns each shard's ShardStatus, as proto/admin.proto describes it."""
        return [json.loads(status) for status in self._connection.status()]

    def set_lr(self, name: str, lr: float) -> int:
        """Changes a tensor's rate on all shards at once. Returns the last step at the old rate."""
        return self._connection.set_lr(name, lr)

    def digest(self) -> str:
        """Returns one hash of all weights, optimizer state and step counts."""
        self._send_edits()
        return self._connection.digest()

    def resize(self, shards: int) -> None:
        """Changes the number of shards of a cluster with etcd, for all jobs, while they train."""
        self._connection.resize(shards)

    def save_snapshot(self, name: str, *, replace: bool = False) -> Snapshot:
        """Saves one cut while training goes on, and returns once it is durable on every shard.

        With `replace`, it then takes the place of any snapshot of that name.
        """
        self._send_edits()
        return Snapshot._parse(self._connection.save_snapshot(name, replace))

    def list_snapshots(self) -> list[Snapshot]:
        """Oldest first."""
        return [Snapshot._parse(manifest) for manifest in self._connection.list_snapshots()]

    def verify_snapshot(self, name: str) -> Snapshot:
        """Has the shards read every byte. DataLossError names a file that is damaged or missing."""
        return Snapshot._parse(self._connection.verify_snapshot(name))

    def copy_snapshot(self, name: str, directory: Path) -> None:
        """Copies a snapshot into a directory of this machine that does not hold one yet."""
        self._connection.copy_snapshot(name, os.fspath(directory))

    def remove_snapshot(self, name: str) -> None:
        """Removes a snapshot, and its backup."""
        self._connection.remove_snapshot(name)

    def restore(self, name: str, *, prefix: str = "", shard: int | None = None) -> None:
        """Replaces the job's state, or only the names with a prefix, or only one shard's share."""
        self._connection.restore(name, prefix, shard)

    def restore_from(self, directory: Path, *, prefix: str = "", shard: int | None = None) -> None:
        """The same from a copy, which may come from a cluster of any size."""
        self._connection.restore_from(os.fspath(directory), prefix, shard)

    def export_weights(self, file: Path) -> None:
        """Writes the weights of one cut as safetensors. A table becomes NAME and NAME.ids."""
        self._send_edits()
        self._connection.export_weights(os.fspath(file))

    def import_weights(self, file: Path, optimizer: OptimizerConfig | None = None) -> int:
        """Assigns the tensors of a safetensors file, creates those that are new, and counts them.

        A model of several files is named by its *.index.json, or by its directory.
        """
        return self._connection.import_weights(
            os.fspath(file), to_json(optimizer) if optimizer else ""
        )
