"""An optimizer's state, which is on the cluster, in the layout of `torch.optim`."""

import dataclasses
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _arrays
from ._client import Client
from ._errors import UnsupportedError
from ._torch_groups import Group
from ._torch_model import checksums, real
from ._torch_table import Rows
from ._torch_weight import TableWeight

type State = dict[str, Any]


def _signature(state: State) -> object:
    """Equal for two states that are equal."""
    return {
        key: (tuple(value.shape), *checksums([value])) if isinstance(value, Tensor) else value
        for key, value in state.items()
    }


def _is_sgd(group: Group) -> bool:
    return "sgd" in group.config


@dataclasses.dataclass
class _Copy:
    state: State
    # Of the state as the cluster has it. None if that is not known.
    signature: object


class ClusterState(MutableMapping[Any, State]):
    """`optimizer.state`. An entry is read when it is first used after a step, and any change to it is
    written before the next.

    A table's entry has a row of each array for each stored id, and `ids`, in order.
    """

    def __init__(self, client: Client) -> None:
        self._client = client
        self._owners: dict[Tensor, tuple[str, Group]] = {}
        self._copies: dict[Tensor, _Copy] = {}

    def add(self, parameter: Tensor, name: str, group: Group) -> None:
        self._owners[parameter] = name, group

    def __bool__(self) -> bool:
        """Otherwise torch.distributed.checkpoint takes a real step, to have the state created."""
        return True

    def __getitem__(self, parameter: Tensor) -> State:
        if parameter not in self._copies:
            state = self._read(parameter)
            self._copies[parameter] = _Copy(state, _signature(state))
        return self._copies[parameter].state

    def __contains__(self, parameter: object) -> bool:
        return isinstance(parameter, Tensor) and parameter in self._owners and bool(self[parameter])

    def __setitem__(self, parameter: Tensor, state: State) -> None:
        if parameter not in self._owners:
            raise UnsupportedError(
                "optimizer.state has entries only for the optimizer's parameters; keep other data elsewhere"
            )
        self._copies.setdefault(parameter, _Copy(state, None)).state = state

    def __delitem__(self, parameter: Tensor) -> None:
        self[parameter] = {}

    def clear(self) -> None:
        for parameter in self._owners:
            del self[parameter]

    def __iter__(self) -> Iterator[Tensor]:
        """It passes over a table that is too large to copy, which `check_size` refuses."""
        fit = [
            p
            for p in self._owners
            if p in self._copies or not (isinstance(p, TableWeight) and p.store.is_too_large())
        ]
        return iter([parameter for parameter in fit if parameter in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def read_all(self) -> None:
        for parameter in self._owners:
            self[parameter]

    def reset(self, names: list[str]) -> None:
        """Has the state and the step count of these tensors start afresh."""
        for parameter, (name, _) in self._owners.items():
            if name in names:
                self[parameter] = {"step": 0}
                self.write(parameter)
        self.forget()

    def forget(self) -> None:
        self._copies = {}

    def changed(self) -> dict[str, Tensor]:
        """Returns the parameters whose state the cluster has yet to get, by name."""
        return {
            self._owners[p][0]: p
            for p, copy in self._copies.items()
            if _signature(copy.state) != copy.signature
        }

    def note_written(self, parameter: Tensor) -> None:
        self._copies[parameter].signature = _signature(self._copies[parameter].state)

    def _read(self, parameter: Tensor) -> State:
        name, group = self._owners[parameter]
        keys, step = self._client.state_names(name), self._client.describe(name).step
        # torch.optim creates a state with the first step, but Adagrad's at once. SGD counts no steps.
        if step == 0 and "adagrad" not in group.config and "rowwise_adagrad" not in group.config:
            return {}
        counts = not _is_sgd(group) or bool(
            group.config.keys() & {"lr_schedule", "momentum_schedule", "lr_decay"}
        )
        state: State = {"step": torch.tensor(float(step))} if counts else {}
        if not keys:
            return state
        if isinstance(parameter, TableWeight):
            ids, rows = parameter.store.scan(with_state=True)
            arrays = np.split(rows[:, parameter.store.dim :], len(keys), axis=1)
            return (
                state
                | {
                    key: torch.from_numpy(array.copy())
                    for key, array in zip(keys, arrays, strict=True)
                }
                | {"ids": torch.from_numpy(ids)}
            )
        like = real(parameter.detach())
        for key, array in zip(
            keys, np.split(self._client.pull_state(name)[like.numel() :], len(keys)), strict=True
        ):
            tensor = torch.from_numpy(array.copy()).to(like.device)
            tensor = tensor.view(like.shape) if tensor.numel() == like.numel() else tensor
            state[key] = torch.view_as_complex(tensor) if parameter.is_complex() else tensor
        return state

    def _arrays(self, parameter: Tensor, keys: list[str], state: State) -> list[Any]:
        """Returns none if the state is to start afresh."""
        name, group = self._owners[parameter]
        given = {key for key, value in state.items() if value is not None} - {"step", "ids"}
        if given and given != set(keys):
            raise ValueError(
                f"the state of {name!r} has {sorted(given)}, and {type(group.config).__name__} "
                f"with these settings keeps {sorted(keys)}"
            )
        return [_arrays.to_numpy(real(state[key])) for key in keys if given]

    def write(self, parameter: Tensor) -> None:
        """Gives the cluster the state, and leaves it its weights."""
        name, group = self._owners[parameter]
        state = self._copies[parameter].state
        keys = self._client.state_names(name)
        arrays = self._arrays(parameter, keys, state)
        if "step" in state:
            step = int(state["step"])
        else:
            # To SGD, step 0 says that there is no momentum yet.
            step = self._client.describe(name).step if _is_sgd(group) else 0
            step = max(step, 1) if arrays else 0 if keys else step
        if isinstance(parameter, TableWeight):
            self._write_rows(parameter, state.get("ids"), arrays, step)
        else:
            weights = self._client._connection.pull_with({name: None}, None, True)[0][name]
            if not arrays:
                self._client.assign(name, weights, reset_state=True)
            whole = (
                np.concatenate([array.ravel() for array in (weights, *arrays)])
                if arrays
                else self._client.pull_state(name)
            )
            self._client.assign_state(name, whole, step)
        self.note_written(parameter)

    def _write_rows(self, weight: TableWeight, ids: Any, arrays: list[Any], step: int) -> None:
        name, client = weight.store.name, self._client
        values = np.concatenate(arrays, axis=1) if arrays else np.empty((0, 0))
        given = Rows.sorted(
            np.arange(len(values))
            if ids is None or not arrays
            else _arrays.ids(ids).view(np.int64),
            values,
        )
        if client.state_names(name):
            for stored, rows in client.scan(name):
                others = ~given.find(stored)[1]
                client.assign(name, rows[others], ids=stored[others], reset_state=True)
        rows = client.pull_state(name, given.ids)
        if arrays:
            rows[:, weight.store.dim :] = given.values
        client.assign_state(name, rows, step, ids=given.ids)

    def check(self, parameter: Tensor, state: State) -> None:
        """Refuses a state that does not fit, before anything has changed."""
        name, group = self._owners[parameter]
        for key, value in state.items():
            if key in ("step", "ids") or value is None or "rowwise_adagrad" in group.config:
                continue
            if isinstance(parameter, TableWeight):
                fits = isinstance(value, Tensor) and value.shape == (
                    len(state.get("ids", value)),
                    parameter.store.dim,
                )
            else:
                fits = isinstance(value, Tensor) and value.shape == parameter.shape
            if not fits:
                raise ValueError(
                    f"the loaded {key} of {name!r} does not have the parameter's shape"
                )


def regroup(
    saved: dict[str, Any], given: list[list[Tensor]], groups: list[dict[str, Any]]
) -> dict[str, Any]:
    """Returns a state dict in the layout of `groups`, if it is in the layout in which they were `given`.

    The two differ where a table has been moved out of a group of dense parameters into one of its own.
    """
    sizes = [len(group["params"]) for group in saved["param_groups"]]
    if sizes != [len(parameters) for parameters in given] or sizes == [
        len(group["params"]) for group in groups
    ]:
        return saved
    places = {
        id(parameter): (group, index)
        for parameters, group in zip(given, saved["param_groups"], strict=True)
        for parameter, index in zip(parameters, group["params"], strict=True)
    }
    regrouped = []
    for group in groups:
        source = places[id(group["params"][0])][0]
        regrouped.append(
            {key: value for key, value in source.items() if key != "param_names"}
            | {"params": [places[id(p)][1] for p in group["params"]]}
        )
    return saved | {"param_groups": regrouped}
