"""Modules whose rows live in a table."""

import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import _arrays, _native
from ._client import Client
from ._config import Initializer, Mode, OptimizerConfig
from ._errors import DataLossError
from ._future import Future

type Ids = NDArray[np.int64]

logger = logging.getLogger("paramd")


class _Rows(torch.autograd.Function):
    """Passes pulled rows on, and gives their gradient to the module."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, rows: list[Tensor], module: "TableModule", ids: Ids
    ) -> Tensor:
        ctx.module, ctx.ids = module, ids
        return rows[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None, None]:
        ctx.module._accumulate(ctx.ids, gradients[0])
        return None, None, None, None


class TableModule(torch.nn.Module):
    """What Embedding and EmbeddingBag have in common.

    `weight` holds no values. It stands for the rows that have a gradient, and its `grad` is theirs,
    summed by id. So clipping, GradScaler and zero_grad treat it as they do any other parameter.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        dim: int,
        *,
        optimizer: OptimizerConfig | None,
        init: Initializer | None,
        consistency: Mode | None,
        padding_idx: int | None,
        dtype: torch.dtype,
        **limits: int,
    ) -> None:
        super().__init__()
        weight = torch.empty(0, dim, dtype=dtype)
        client.create_table(
            name,
            dim,
            optimizer=optimizer,
            init=init,
            mode=consistency,
            dtype=_arrays.stored_type(weight),
            **limits,
        )
        self.client = client
        self.name = name
        self.embedding_dim = dim
        self.optimizer = optimizer
        self.padding_idx = padding_idx
        self.weight = torch.nn.Parameter(weight, requires_grad=optimizer is not None)
        self._ids: Ids = np.empty(0, np.int64)
        self._sent = False
        self._prefetched: list[tuple[Ids, Future[Any]]] = []

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.embedding_dim}"

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_prefetched": []}  # type: ignore[no-any-return, no-untyped-call]

    def _save_to_state_dict(self, *_: Any, **__: Any) -> None:
        """The rows are the cluster's to save."""

    def _load_from_state_dict(self, *_: Any, **__: Any) -> None:
        """The same."""

    def prefetch(self, ids: Tensor) -> None:
        """Starts to fetch the rows that a later call with the same ids will use.

        They are as of now, and so can lack the steps between now and then.
        """
        distinct, _ = _native.distinct(ids)
        future = self.client.pull_async(self.name, distinct)
        future._observed = True  # If it fails, the call that needs the rows tries again.
        self._prefetched = [*self._prefetched[-7:], (distinct, future)]

    def _pull(self, distinct: Ids) -> Any:
        try:
            for index, (ids, future) in enumerate(self._prefetched):
                if np.array_equal(ids, distinct):
                    del self._prefetched[: index + 1]
                    return future.result()
            return self.client.pull(self.name, distinct)
        except DataLossError as error:
            logger.warning("training goes on with the cluster's weights: %s", error)
            return self.client.pull(self.name, distinct)

    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Returns the distinct rows, each id's index among them, and the padding's."""
        distinct, places = _native.distinct(ids)
        pulled = self._pull(distinct)
        padding = None
        if self.padding_idx is not None and len(
            found := np.flatnonzero(distinct == self.padding_idx)
        ):
            padding = int(found[0])
            pulled[padding] = 0
        rows = torch.from_numpy(pulled).to(self.weight.device, self.weight.dtype)
        if self.weight.requires_grad and torch.is_grad_enabled():
            rows = _Rows.apply(self.weight, [rows], self, distinct)  # type: ignore[no-untyped-call]
        return rows, torch.from_numpy(places).to(self.weight.device), padding

    def _pending(self) -> tuple[Ids, Tensor] | None:
        """The gradient that the next step would send."""
        gradient = self.weight.grad
        # zero_grad(set_to_none=False) leaves zeros, which must not step the last batch's rows.
        if gradient is None or (self._sent and not gradient.any()):
            return None
        return self._ids, gradient

    @torch.no_grad()
    def _accumulate(self, ids: Ids, gradient: Tensor) -> None:
        if self.padding_idx is not None:
            real = ids != self.padding_idx
            ids, gradient = ids[real], gradient[torch.from_numpy(real)]
        if earlier := self._pending():
            ids, places = _native.distinct(np.concatenate([earlier[0], ids]))
            index = torch.from_numpy(places).to(gradient.device)
            gradient = gradient.new_zeros(len(ids), self.embedding_dim).index_add_(
                0, index, torch.cat([earlier[1], gradient])
            )
        self.weight.grad = None
        self.weight.data = self.weight.new_zeros(()).expand(gradient.shape)
        self.weight.grad = gradient.contiguous()
        self._ids, self._sent = ids, False


class Embedding(TableModule):
    """`torch.nn.Embedding` over a table of unbounded ids, which it creates or attaches to.

    Its gradients go out with the step of the `Optimizer` that has the model. Without an `optimizer` of
    its own it is frozen. Its rows start as N(0, 1), or as `init` says, and are updated asynchronously
    unless `mode` says otherwise. The row of `padding_idx` reads as zeros, and gets no gradient.
    `limits` are the `admit_after` and `expire_after` of `paramd.Table`.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        dim: int,
        *,
        optimizer: OptimizerConfig | None,
        init: Initializer | None = None,
        mode: Mode | None = None,
        padding_idx: int | None = None,
        dtype: torch.dtype = torch.float32,
        **limits: int,
    ) -> None:
        super().__init__(
            client,
            name,
            dim,
            optimizer=optimizer,
            init=init,
            consistency=mode,
            padding_idx=padding_idx,
            dtype=dtype,
            **limits,
        )

    def forward(self, input: Tensor) -> Tensor:
        rows, places, _ = self._look_up(input)
        return torch.nn.functional.embedding(places, rows)


class EmbeddingBag(TableModule):
    """`torch.nn.EmbeddingBag` over a table, as `Embedding` is.

    As in PyTorch, `mode` is "sum", "mean" or "max". The table's own mode is `consistency`.
    """

    def __init__(
        self,
        client: Client,
        name: str,
        dim: int,
        *,
        optimizer: OptimizerConfig | None,
        init: Initializer | None = None,
        mode: str = "mean",
        consistency: Mode | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        dtype: torch.dtype = torch.float32,
        **limits: int,
    ) -> None:
        if mode not in ("sum", "mean", "max"):
            raise ValueError(
                f"mode is {mode!r}; it must be sum, mean or max. A paramd mode goes in consistency"
            )
        super().__init__(
            client,
            name,
            dim,
            optimizer=optimizer,
            init=init,
            consistency=consistency,
            padding_idx=padding_idx,
            dtype=dtype,
            **limits,
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        rows, places, padding = self._look_up(input)
        return torch.nn.functional.embedding_bag(
            places,
            rows,
            None if offsets is None else offsets.to(places),
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=padding,
        )
