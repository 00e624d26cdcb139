"""What tensors are created from, and what the cluster says about them."""

import dataclasses
import datetime
import json
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from . import _arrays
from ._config import Initializer, Mode, OptimizerConfig
from ._errors import InvalidArgumentError


def to_json(message: dict[str, Any]) -> str:
    """NumPy's and PyTorch's scalars count as numbers."""
    try:
        return json.dumps(message, default=lambda number: number.item(), allow_nan=False)
    except (ValueError, AttributeError) as error:
        raise InvalidArgumentError(
            f"{message} holds something other than finite numbers"
        ) from error


def _definition(name: str, dtype: DTypeLike, **fields: Any) -> str:
    return to_json({"name": name, "type": _arrays.element_type(dtype).name.upper(), **fields})


@dataclasses.dataclass
class Parameter:
    """A dense parameter, made from `values`, or else from `shape` and `init`.

    Without an optimizer it takes no gradients. By default its type is that of the values, or float32.
    """

    name: str
    values: Any = None
    _: dataclasses.KW_ONLY
    optimizer: OptimizerConfig | None = None
    mode: Mode | None = None
    shape: Sequence[int] | None = None
    init: Initializer | None = None
    dtype: DTypeLike | None = None

    def _native(self) -> tuple[str, object]:
        if self.values is None and (self.shape is None or self.init is None):
            raise InvalidArgumentError(f"{self.name!r} needs values, or else a shape and an init")
        shape = np.shape(self.values) if self.shape is None else self.shape
        dtype = np.float32 if self.values is None else _arrays.stored_type(self.values)
        fields = {
            "shape": list(shape),
            "optimizer": self.optimizer,
            "init": self.init,
            "mode": self.mode,
        }
        return _definition(
            self.name, dtype if self.dtype is None else self.dtype, **fields
        ), self.values


@dataclasses.dataclass
class Table:
    """A map from any 64-bit id to a row of `dim` values, which start as N(0, 1) or as `init` says."""

    name: str
    dim: int
    _: dataclasses.KW_ONLY
    optimizer: OptimizerConfig | None = None
    mode: Mode | None = None
    init: Initializer | None = None
    dtype: DTypeLike = np.float32
    admit_after: int = 0
    """An id gets a row only with its gradient in this many steps."""
    expire_after: int = 0
    """If above 0, a row that none of so many steps has written starts afresh."""

    def _native(self) -> tuple[str, object]:
        return _definition(
            self.name,
            self.dtype,
            dim=self.dim,
            admit_after=self.admit_after,
            expire_after=self.expire_after,
            optimizer=self.optimizer,
            init=self.init,
            mode=self.mode,
        ), None


@dataclasses.dataclass
class Alias:
    """A second name for a tensor, as for tied weights. Gradients under both names are summed."""

    name: str
    target: Parameter | Table

    def _native(self) -> tuple[str, object]:
        target = json.loads(self.target._native()[0])
        kept = {field: target[field] for field in ("type", "shape", "dim") if field in target}
        return to_json({"name": self.name, "shares": target["name"], **kept}), None


class Version(NamedTuple):
    """One state of a tensor's weights."""

    number: int
    """Rises by 1 with each step or assignment, and jumps ahead after a restore or a crash."""
    generation: int
    """Tells a tensor from an earlier one of the same name."""


class StaleGradient(NamedTuple):
    """A gradient that was dropped or damped: as too stale, or as too late for its round."""

    name: str
    staleness: int
    damping: float
    """The share of the rate at which it stepped: 0 if it was dropped."""


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """A tensor as the cluster has it. Rows and bytes are the totals of all shards."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...] | None
    """None for a table."""
    dim: int | None
    mode: Mode
    step: int
    samples: int
    version: int
    rows: int
    bytes: int
    lost: bool
    lr: float | None
    """The rate that an operator has set."""
    definition: dict[str, Any]
    origin: int
    """Changes when the tensor is restored or created anew."""

    @classmethod
    def _parse(cls, text: str) -> Self:
        info = json.loads(text)
        definition = info["definition"]
        return cls(
            name=definition["name"],
            dtype=np.dtype(definition["type"].lower()),
            shape=None if "dim" in definition else tuple(map(int, definition["shape"])),
            dim=definition.get("dim"),
            mode=Mode(definition.get("mode", {})),
            lost=info["lost"],
            lr=info.get("lr"),
            definition=definition,
            **{
                count: int(info[count])
                for count in ("step", "samples", "version", "rows", "bytes", "origin")
            },
        )


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One cut of a job."""

    name: str
    time: datetime.datetime
    step: int
    """The highest step count of any tensor."""
    tensors: int
    bytes: int
    automatic: bool

    @classmethod
    def _parse(cls, text: str) -> Self:
        manifest = json.loads(text)
        return cls(
            name=manifest["name"],
            time=datetime.datetime.fromtimestamp(int(manifest["unix_micros"]) / 1e6, datetime.UTC),
            step=int(manifest["step"]),
            tensors=manifest["tensors"],
            bytes=sum(int(part["bytes"]) for part in manifest["parts"]),
            automatic=manifest["automatic"],
        )
