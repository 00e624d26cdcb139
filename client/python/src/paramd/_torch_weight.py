"""The `weight` of a table's module."""

import copy
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import numpy as np
import torch
from torch import Tensor

from . import _native
from ._errors import UnsupportedError
from ._tables import Ids
from ._torch_table import TableStore

# What needs no values, and so means for a table what it means for any parameter.
_PROPERTIES = frozenset({
    "grad", "_grad", "requires_grad", "dtype", "device", "layout", "ndim", "itemsize", "is_leaf",
    "grad_fn", "retains_grad", "_version", "is_cpu", "is_cuda", "is_xla", "is_meta", "is_sparse",
    "is_quantized", "is_nested", "is_mkldnn", "names", "_backward_hooks",
})  # fmt: skip
_METHODS = frozenset({
    "__hash__", "__dir__", "dim", "ndimension", "element_size", "is_floating_point", "is_complex",
    "requires_grad_", "get_device", "backward", "new_zeros", "new_ones", "new_full", "new_empty",
    "new_tensor",
})  # fmt: skip


def refuse(name: str, use: str) -> NoReturn:
    raise UnsupportedError(
        f"the weight of the table {name!r} has its values on the cluster, so it does not support {use}. "
        "To set first values, give the module init=, or use from_pretrained. To read rows, call the "
        "module on their ids, or use its state_dict; to replace them, use load_state_dict. To decay them, "
        "give its optimizer weight_decay. Step it with paramd.torch.Optimizer, and not with torch.optim "
        "or under DistributedDataParallel. To average models, average their state_dicts. Leave it out "
        "of any other loop over parameters"
    )


class _Shape:
    """A table has a row for every id, so only its second dimension has a size."""

    def __init__(self, store: TableStore) -> None:
        self._store = store

    def __len__(self) -> int:
        return 2

    def __getitem__(self, dimension: object) -> int:
        if dimension not in (1, -1):
            refuse(self._store.name, "asking for its number of rows")
        return self._store.dim

    def __repr__(self) -> str:
        return f"[*, {self._store.dim}]"


class TableWeight(torch.nn.Parameter):
    """Stands for a table among a model's parameters. Whatever would need its values raises.

    Its `grad` has a row for each id that has a gradient. So clipping, GradScaler and zero_grad treat
    it as they do any other parameter.
    """

    store: TableStore
    _ids: Ids
    _grad_version: int

    def __new__(cls, store: TableStore, dtype: torch.dtype, requires_grad: bool) -> Self:
        weight: Self = Tensor._make_subclass(
            cls, torch.zeros(1, store.dim, dtype=dtype), requires_grad
        )
        weight.store, weight._ids, weight._grad_version = store, np.empty(0, np.int64), 0
        return weight

    @classmethod
    def of(cls, store: TableStore, dtype: torch.dtype, trainable: bool) -> "TableWeight":
        """Modules that train one table share one weight, as tied modules do in PyTorch."""
        shared = store.weight() if store.weight and trainable else None
        weight: TableWeight = cls(store, dtype, trainable) if shared is None else shared
        if trainable:
            store.weight = weakref.ref(weight)
        return weight

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", str(func))
        if name in ("__get__", "__set__"):
            name = getattr(func, "__self__").__name__  # noqa: B009
            allowed = name in _PROPERTIES
        else:
            allowed = name in _METHODS
        if not allowed:
            given = torch.utils._pytree.tree_leaves((args, kwargs))
            refuse(
                next((leaf.store.name for leaf in given if isinstance(leaf, cls)), ""), f"`{name}`"
            )
        with torch._C.DisableTorchFunctionSubclass():  # type: ignore[no-untyped-call]
            return func(*args, **kwargs or {})

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return _Shape(self.store)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        """Of the rows that are stored, or of one: some of nn.init pass over an empty tensor in silence."""
        return max(self.store.count(), 1) * self.store.dim

    nelement = numel

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TableWeight({self.store.name!r}, {self.store.dim}, requires_grad={self.requires_grad})"

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return TableWeight, (self.store, self.dtype, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TableWeight":
        return TableWeight(copy.deepcopy(self.store, memo), self.dtype, self.requires_grad)

    def convert(self, function: Callable[[Tensor], Tensor]) -> None:
        """As `Module.to` does to a parameter: lookups then give rows of that type, on that device."""
        gradient, like = self.pending(), function(self.new_zeros(1, self.store.dim))
        if like.is_meta or not like.is_floating_point():
            refuse(self.store.name, f"a move to {like.dtype} on {like.device}")
        self._set_gradient(*(gradient or (self._ids[:0], like[:0])), like)
        if gradient is None:
            self.grad = None

    def _set_gradient(self, ids: Ids, rows: Tensor, like: Tensor) -> None:
        # Some reductions, such as the infinity norm, refuse a tensor without elements.
        gradient = rows.to(like).contiguous() if len(ids) else like.new_zeros(1, self.store.dim)
        with torch._C.DisableTorchFunctionSubclass():  # type: ignore[no-untyped-call]
            self.grad = None
            # Autograd wants a gradient of the parameter's own shape.
            self.data = like.new_zeros(()).expand(gradient.shape)
            self.grad = gradient
        self._ids, self._grad_version = ids, gradient._version

    def gradient_edits(self) -> int:
        """How often the gradient has been changed in place since the last backward pass."""
        return 0 if self.grad is None else self.grad._version - self._grad_version

    def pending(self) -> tuple[Ids, Tensor] | None:
        """The gradient that the next step would send."""
        gradient = self.grad
        if gradient is None:
            return None
        # zero_grad(set_to_none=False) leaves zeros, which must not step the last batch's rows.
        count = 0 if self.gradient_edits() and not gradient.any() else len(self._ids)
        return self._ids[:count], gradient[:count]

    def accumulate(self, ids: Ids, gradient: Tensor) -> None:
        if (earlier := self.pending()) and len(earlier[0]):
            ids, places = _native.distinct(np.concatenate([earlier[0], ids]))
            index = torch.from_numpy(places).to(gradient.device)
            gradient = gradient.new_zeros(len(ids), self.store.dim).index_add_(
                0, index, torch.cat([earlier[1], gradient])
            )
        self._set_gradient(ids, gradient, gradient)
