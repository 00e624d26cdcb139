"""The gradients of one step, as DistributedDataParallel and torch.optim would have them."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from . import _tables
from ._errors import UnsupportedError
from ._tables import Ids
from ._torch_model import real
from ._torch_weight import TableWeight

type Gradient = Tensor | tuple[Ids, Tensor] | None


def values_of(gradient: Tensor | tuple[Ids, Tensor]) -> Tensor:
    return gradient[1] if isinstance(gradient, tuple) else gradient


def gradient_of(parameter: Tensor) -> Gradient:
    if isinstance(parameter, TableWeight):
        return parameter.pending()
    return None if parameter.grad is None else real(parameter.grad.resolve_conj())


def norm_of(gradients: list[Tensor]) -> float:
    dense = [
        gradient.coalesce().values() if gradient.is_sparse else gradient for gradient in gradients
    ]
    return float(torch.nn.utils.get_total_norm(dense))


def with_all_rows(
    weight: TableWeight, gradient: tuple[Ids, Tensor], decays: bool
) -> tuple[Ids, Tensor]:
    """Adds a gradient of zero for every other row, as `torch.nn.Embedding` has."""
    store, (ids, rows) = weight.store, gradient
    assert store.client is not None
    if store.is_too_large() or (decays and not store.client.contains(store.name, ids).all()):
        raise UnsupportedError(
            "PyTorch applies a group's weight_decay and momentum to every row in every step, and "
            f"the table {store.name!r} has too many rows for that, or ids without a row. Give them "
            "to the table's own optimizer, which applies them to the rows of each batch, and "
            "leave the table out of that group"
        )
    stored = [batch for batch, _ in store.client._scan(store.name, _tables.IDS_ONLY)]
    others = np.setdiff1d(np.concatenate([ids[:0], *stored]), ids)
    return np.concatenate([ids, others]), torch.cat([rows, rows.new_zeros(len(others), store.dim)])


def tell_scaler_of_overflow() -> None:
    """Has the GradScaler whose `step` is under way lower its scale, as it would for an overflow of its own."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), GradScaler):
        frame = frame.f_back
    # It shows the optimizer only a copy of its findings.
    for found in (
        frame.f_locals["optimizer_state"]["found_inf_per_device"].values() if frame else ()
    ):
        found.fill_(1)


class GradientGuard:
    """Refuses a gradient that has been changed since the backward pass.

    Under DistributedDataParallel such a change acts on the mean of all ranks, which is not known here.
    """

    def __init__(self) -> None:
        self._hooks: dict[Tensor, Any] = {}
        # The gradient that each parameter's last backward pass has left, and its version.
        self._left: dict[Tensor, tuple[int, int]] = {}

    def watch(self, parameter: Tensor) -> None:
        if (
            parameter.requires_grad
            and not isinstance(parameter, TableWeight)
            and parameter not in self._hooks
        ):
            left = self._left

            def note(own: Tensor) -> None:
                if own.grad is not None:
                    left[own] = id(own.grad), own.grad._version

            self._hooks[parameter] = parameter.register_post_accumulate_grad_hook(note)  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def check(self, parameter: Tensor, name: str, allowed: int) -> None:
        """`allowed` is the number of changes that a GradScaler has made."""
        self.watch(parameter)
        gradient, left = parameter.grad, self._left.pop(parameter, None)
        if gradient is None:
            return
        if isinstance(parameter, TableWeight):
            edited = parameter.gradient_edits() > allowed
        else:
            edited = left is not None and (
                id(gradient) != left[0] or gradient._version - left[1] > allowed
            )
        if edited and (gradient.is_sparse or gradient.any()):
            raise UnsupportedError(
                f"the gradient of {name!r} has been changed since the backward pass, as by "
                "clip_grad_norm_. That has seen only this rank's gradient, where "
                "DistributedDataParallel gives it the mean of all. To clip the mean, give the "
                "optimizer clip_norm= instead. To scale it, scale the loss. If each rank is to "
                "change its own, give local_gradients=True"
            )
