"""Parameter groups: how the settings of each reach the cluster."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from ._config import OptimizerConfig
from ._errors import UnsupportedError
from ._torch_model import Slot
from ._torch_weight import TableWeight

# With these, PyTorch moves every row in every step, and not only those of the batch.
_MOVES_ALL_ROWS = ("weight_decay", "momentum")


def defaults_of(config: OptimizerConfig) -> dict[str, Any]:
    """Returns the keys that a group of `torch.optim` has, so that either can load the other's state."""
    return _torch_defaults(type(config).__name__) | config.arguments


@functools.cache
def _torch_defaults(name: str) -> dict[str, Any]:
    theirs = getattr(torch.optim, name, None)
    return dict(theirs([torch.zeros(1)]).defaults) if theirs else {"maximize": False}


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.item()
    return tuple(map(_plain, value)) if isinstance(value, list | tuple) else value


def config_of(group: dict[str, Any], base: OptimizerConfig) -> OptimizerConfig:
    """Returns `base` with the group's settings."""
    defaults = defaults_of(base)
    # In torch.optim, this key is all that tells AdamW from Adam.
    if defaults.get("decoupled_weight_decay") and not group.get("decoupled_weight_decay", True):
        raise UnsupportedError(
            "these are the settings of Adam, and the optimizer is AdamW. Create it with paramd.Adam"
        )
    return base.replace(
        **{
            key: _plain(group[key])
            for key in defaults
            if key in group and _plain(group[key]) != _plain(defaults[key])
        }
    )


def _momentum(settings: dict[str, Any]) -> float:
    return float(settings["betas"][0] if "betas" in settings else settings.get("momentum", 0))


@dataclasses.dataclass
class Group:
    """What belongs to one entry of `param_groups`: dense parameters, or one table.

    Attributes:
        config: what the cluster has.
        own: the table's own config.
        implied: the table's group is not one that the user has given.
    """

    config: OptimizerConfig
    slots: list[Slot] = dataclasses.field(default_factory=list)
    table: TableWeight | None = None
    own: OptimizerConfig | None = None
    implied: bool = False
    _settings: dict[str, Any] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.settle(self.config)

    def settle(self, config: OptimizerConfig) -> None:
        self.config = config
        self._settings = {key: _plain(value) for key, value in defaults_of(config).items()}

    @property
    def names(self) -> list[str]:
        return [slot.name for slot in self.slots] if self.table is None else [self.table.store.name]

    @property
    def moves_all_rows(self) -> bool:
        """Whether the group, rather than the table's own optimizer, has asked for decay or momentum."""
        own = {} if self.own is None else self.own.arguments
        return any(
            self._settings[key] != own[key] and self._settings[key]
            for key in _MOVES_ALL_ROWS
            if key in own
        )

    def parameters_in(self, group: dict[str, Any]) -> list[Tensor]:
        own: list[Tensor] = (
            [slot.tensor for slot in self.slots] if self.table is None else [self.table]
        )
        if list(map(id, own)) != list(map(id, group["params"])):
            raise UnsupportedError(
                "a group's params have been changed by hand; use add_param_group, or create a new optimizer"
            )
        return own

    def check_loaded(self, group: dict[str, Any]) -> None:
        if lacking := next(iter(self.config.rule_arguments - group.keys()), None):
            raise ValueError(
                f"the loaded group of {self.names[0]!r} has no {lacking}, so it is not one of "
                f"{type(self.config).__name__}"
            )

    def rate(self, group: dict[str, Any]) -> float | None:
        """None leaves the rate to the cluster, where an operator can set it."""
        rate = _plain(group["lr"])
        return float(rate) if "initial_lr" in group or rate != self._settings["lr"] else None

    def momentum(self, group: dict[str, Any]) -> float | None:
        """As the rate, it travels with the push."""
        given = _momentum(
            {
                key: group.get(key, self._settings[key])
                for key in ("betas", "momentum")
                if key in self._settings
            }
        )
        return None if given == _momentum(self._settings) else given

    def changed_config(self, group: dict[str, Any], stepped: bool) -> OptimizerConfig | None:
        """Returns the config that the cluster needs, if a setting has changed that cannot travel."""
        changed = {
            key
            for key, value in self._settings.items()
            if key != "lr" and _plain(group.get(key, value)) != value
        }
        if "betas" in changed and _plain(group["betas"][1]) == self._settings["betas"][1]:
            changed.remove("betas")
        if "momentum" in changed and group["momentum"] and self._settings["momentum"]:
            changed.remove("momentum")
        if not changed:
            return None
        if (
            stepped
            and "momentum" in changed
            and (self._settings["momentum"] or group.get("dampening"))
        ):
            raise UnsupportedError(
                "a momentum cannot be switched off, or on with dampening, once steps have been "
                "taken. Create a new optimizer"
            )
        return config_of(group | {"lr": self._settings["lr"]}, self.config)


def check_cycle(groups: list[Group], given: list[dict[str, Any]], dense: OptimizerConfig) -> None:
    """One max_lr means one rate for all groups, though the user has given a table a rate of its own."""
    peaks = {group["max_lr"] for group in given if "max_lr" in group}
    for group in groups:
        if (
            len(peaks) == 1
            and group.implied
            and group.own
            and group.own.arguments["lr"] not in (dense.arguments["lr"], *peaks)
        ):
            raise UnsupportedError(
                f"the scheduler's one max_lr would replace the rate of {group.own.arguments['lr']} "
                f"that the table {group.names[0]!r} has. Give max_lr as a list, with a rate for "
                f"each of the optimizer's {len(groups)} groups. A table's group comes after the "
                "others, unless params= has one for it"
            )
