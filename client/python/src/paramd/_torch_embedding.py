"""Modules whose rows live in a table."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from . import _arrays, _native
from ._client import Client
from ._config import Initializer, Mode, OptimizerConfig
from ._errors import UnsupportedError
from ._tables import Ids
from ._tensors import Table
from ._torch_table import Rows, TableStore
from ._torch_weight import TableWeight, refuse


class _Lookup(torch.autograd.Function):
    """Passes pulled rows on, and gives their gradient to the table's weight."""

    @staticmethod
    def forward(
        ctx: Any, weight: TableWeight, rows: list[Tensor], ids: Ids, padding: int | None
    ) -> Tensor:
        ctx.weight, ctx.ids, ctx.padding = weight, ids, padding
        return rows[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None, None]:
        ids, gradient = ctx.ids, gradients[0]
        if torch.is_grad_enabled():
            refuse(ctx.weight.store.name, "backward(create_graph=True)")
        if ctx.padding is not None:
            real = np.arange(len(ids)) != ctx.padding
            ids, gradient = ids[real], gradient[torch.from_numpy(real)]
        ctx.weight.accumulate(ids, gradient)
        return None, None, None, None


class TableModule(torch.nn.Module):
    """What Embedding and EmbeddingBag have in common.

    The `state_dict` has the stored rows as `weight`, and their `ids`, in order. A `weight` without `ids`,
    as `torch.nn.Embedding` saves it, is loaded as rows 0 to n - 1.
    """

    weight: TableWeight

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
        if unknown := limits.keys() - {"admit_after", "expire_after"}:
            raise UnsupportedError(
                f"a table takes no {unknown.pop()}; leave it out, or use torch.nn.Embedding"
            )
        super().__init__()
        stored_type = _arrays.stored_type(torch.empty(0, dtype=dtype))
        self.table = Table(
            name, dim, optimizer=optimizer, mode=consistency, init=init, dtype=stored_type, **limits
        )
        self.name = name
        self.embedding_dim = dim
        self.padding_idx = padding_idx
        self.weight = TableWeight.of(
            TableStore.attach(client, self.table), dtype, trainable=optimizer is not None
        )

    @classmethod
    def from_pretrained(
        cls, client: Client, name: str, embeddings: Tensor, *, ids: Any = None, **options: Any
    ) -> Self:
        """Returns a module whose rows start as `embeddings`, under `ids` or else from 0 on.

        As with a dense parameter's first values, a run that resumes goes on from the cluster's rows.
        """
        options = {"optimizer": None, "dtype": embeddings.dtype, **options}
        module = cls(client, name, embeddings.shape[-1], **options)
        module.weight.store.load(module._rows_of(embeddings, ids), first_values=True)
        return module

    @property
    def client(self) -> Client | None:
        """None in a copy, which is independent of the cluster."""
        return self.weight.store.client

    @property
    def optimizer(self) -> OptimizerConfig | None:
        return self.table.optimizer

    @property
    def max_state_bytes(self) -> int:
        """The most that the table may take on the cluster and still be saved or copied: 2 GiB."""
        return self.weight.store.max_state_bytes

    @max_state_bytes.setter
    def max_state_bytes(self, most: int) -> None:
        self.weight.store.max_state_bytes = most

    def extra_repr(self) -> str:
        return f"{self.name!r}, {self.embedding_dim}"

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        if name == "weight" and not (
            isinstance(param, TableWeight) and param.store.dim == self.embedding_dim
        ):
            refuse(self.name, "being replaced")
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with torch.no_grad():
            self.weight.convert(fn)
        return self

    def _rows_of(self, values: Any, ids: Any) -> Rows:
        if (
            not isinstance(values, Tensor)
            or values.dim() != 2
            or values.shape[1] != self.embedding_dim
        ):
            raise ValueError(
                f"copying a param with shape {getattr(values, 'shape', type(values))} from checkpoint, "
                f"the shape in current model is [*, {self.embedding_dim}]."
            )
        numbered = np.arange(len(values)) if ids is None else _arrays.ids(ids).view(np.int64)
        if numbered.shape != values.shape[:1] or len(np.unique(numbered)) != len(numbered):
            raise ValueError(f"its {len(values)} rows need as many ids, all different.")
        return Rows.sorted(numbered, _arrays.values(values, np.dtype(self.table.dtype).name))

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        ids, values = self.weight.store.read()
        destination[prefix + "weight"] = torch.from_numpy(values).to(
            self.weight.device, self.weight.dtype
        )
        destination[prefix + "ids"] = torch.from_numpy(ids)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        for hook in self._load_state_dict_pre_hooks.values():
            hook(
                state_dict,
                prefix,
                local_metadata,
                strict,
                missing_keys,
                unexpected_keys,
                error_msgs,
            )
        weight, ids = prefix + "weight", prefix + "ids"
        unexpected_keys += [
            key for key in state_dict if key.startswith(prefix) and key not in (weight, ids)
        ]
        if weight not in state_dict:
            missing_keys.append(weight)
            return
        try:
            rows = self._rows_of(state_dict[weight], state_dict.get(ids))
        except ValueError as mismatch:
            error_msgs.append(f"size mismatch for {weight}: {mismatch}")
        else:
            self.weight.store.load(rows)
            self.weight.store.loaded_with_model = bool(prefix)

    def prefetch(self, ids: Tensor) -> None:
        """Starts to fetch the rows that a later call with the same ids will use.

        They are as of now, and so can lack the steps between now and then.
        """
        self.weight.store.prefetch(_native.distinct(ids)[0])

    def _look_up(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Returns the distinct rows, each id's index among them, and the padding's."""
        weight = self.weight
        if not isinstance(weight, TableWeight):
            refuse(self.name, "being replaced, as functional_call and parametrizations do")
        if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined, no-untyped-call]
            raise UnsupportedError(
                f"a trace would keep only this batch's rows of the table {self.name!r}. Load the "
                "model's state_dict into one with torch.nn.Embedding, and trace that"
            )
        distinct, places = _native.distinct(ids)
        pulled = weight.store.pull(distinct)
        padding = None
        if self.padding_idx is not None and len(
            found := np.flatnonzero(distinct == self.padding_idx)
        ):
            padding = int(found[0])
            # A padding row that has been loaded counts. An unseen one may have come rounded.
            if np.allclose(
                pulled[padding], weight.store.initial_rows(self.padding_idx), rtol=2**-7, atol=1e-7
            ):
                pulled[padding] = 0
        rows = torch.from_numpy(pulled).to(weight.device, weight.dtype)
        if weight.requires_grad and torch.is_grad_enabled():
            if self.optimizer is None:
                raise UnsupportedError(
                    f"the table {self.name!r} cannot be unfrozen, because its module has "
                    "optimizer=None. Give it an optimizer, and freeze it with "
                    "requires_grad_(False)"
                )
            rows = _Lookup.apply(weight, [rows], distinct, padding)  # type: ignore[no-untyped-call]
        return rows, torch.from_numpy(places).to(weight.device), padding


class Embedding(TableModule):
    """`torch.nn.Embedding` over a table of unbounded ids, which it creates or attaches to.

    Its gradients go out with the step of the `Optimizer` that has the model. Without an `optimizer` of
    its own it is frozen, and can read a table that others train. Its rows start as N(0, 1), or as `init`
    says. They are in the dense parameters' mode, unless `mode` says otherwise. The row of `padding_idx`
    starts as zeros, and gets no gradient.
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

    @_disable_dynamo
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

    @_disable_dynamo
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
