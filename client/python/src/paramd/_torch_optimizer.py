"""The optimizer that steps a model's parameters on the cluster."""

import json
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ._arrays import shared_arrays
from ._client import Client
from ._config import Mode, OptimizerConfig, Sync
from ._errors import (
    AlreadyExistsError,
    DataLossError,
    InvalidArgumentError,
    NotFoundError,
    RestoredError,
)
from ._tensors import Alias, Parameter
from ._torch_embedding import TableModule, logger


class Optimizer(torch.optim.Optimizer):
    """Steps a model on the cluster, and keeps the model's weights up to date.

    The first trainer's values become the cluster's. Every later one, and one that starts again, takes
    the cluster's. Parameters and buffers get the names of the model's `state_dict`.

    Args:
        client: the trainer's connection.
        model: its `Embedding` and `EmbeddingBag` modules step too, each with its own optimizer.
        optimizer: such as `paramd.Adam(lr=1e-3)`.
        params: parameters or parameter groups, as `torch.optim` takes them. By default all of the
            model's. Tables get groups of their own, after the others.
        mode: of the dense parameters. By default the one that they have on the cluster, or else `Sync`
            if the client knows the number of trainers, as it does under torchrun, or else `Async`.
            Several trainers that find asynchronous parameters must ask for that mode.
        prefix: goes before each name, so that a job can hold several models.

    Attributes:
        steps: how often this rank has called `step`, over all its starts.
        record: what its last `step` was given as `record`.
    """

    # Has GradScaler call `step` also for a batch that overflowed, which others would wait for.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        client: Client,
        model: torch.nn.Module,
        optimizer: OptimizerConfig,
        *,
        params: Iterable[Any] | None = None,
        mode: Mode | None = None,
        prefix: str = "",
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                "give the model itself, which names the parameters; groups go in params="
            )
        if not isinstance(optimizer, OptimizerConfig):
            raise TypeError("the optimizer must be one of paramd's, such as paramd.Adam(lr=1e-3)")
        self.client = client
        self._config = optimizer
        self._mode = mode
        self._tables: dict[Tensor, TableModule] = {
            module.weight: module for module in model.modules() if isinstance(module, TableModule)
        }
        self._names: dict[Tensor, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(parameter, []).append(
                self._tables[parameter].name if parameter in self._tables else prefix + name
            )
        # What each group was created with, and each dense parameter's version when it was last pulled.
        self._settings: list[dict[str, Any]] = []
        self._versions: dict[Tensor, int] = {}
        self._buffers = _Buffers(client, model, prefix)
        groups = list(model.parameters() if params is None else params)
        if not groups or not isinstance(groups[0], dict):
            groups = [{"params": groups}]
        self._held_back: list[dict[str, Any]] | None = []
        super().__init__(groups, dict(optimizer.arguments))
        held_back, self._held_back = self._held_back, None
        for group in held_back:
            self._add_group(group, {})
        if not self.param_groups:
            raise ValueError("the optimizer has no parameters")
        self._buffers.create()
        _move_to_shared_memory(list(self._versions))
        self._holder = self._names[self.param_groups[0]["params"][0]][0]
        self.steps, self.record = 0, None
        self.pull()
        self._read_record()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Creates or attaches to more of the model's parameters."""
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters must be in an ordered collection, not in a set")
        parameters = [
            p[1] if isinstance(p, tuple) else p
            for p in ([given] if isinstance(given, Tensor) else given)
        ]
        if not all(parameter in self._names for parameter in parameters):
            raise ValueError("a parameter is not one of the model's, and so has no name")
        dense = [parameter for parameter in parameters if parameter not in self._tables]
        if dense:
            changes = {key: param_group[key] for key in self.defaults if key in param_group}
            config = self._config.replace(**changes)
            self._add_group(param_group | {"params": dense}, config.arguments)
            self._create(dense, config)
        for table in (
            self._tables[parameter] for parameter in parameters if parameter in self._tables
        ):
            if table.optimizer is None:
                continue
            if table.client is not self.client:
                raise ValueError(f"the table {table.name!r} has another client than the optimizer")
            group = {"params": [table.weight], "lr": table.optimizer.arguments["lr"]}
            if not dense and "lr" in param_group:
                group["lr"] = param_group["lr"]
            if self._held_back is None:
                self._add_group(group, {})
            else:
                self._held_back.append(group)
        if dense and self._held_back is None:
            self._pull(dense)

    def _add_group(self, group: dict[str, Any], settings: dict[str, Any]) -> None:
        super().add_param_group(group)
        table = self._tables.get(group["params"][0])
        self._settings.append(
            {"lr": table.optimizer.arguments["lr"]} if table and table.optimizer else settings
        )

    def _default_mode(self, name: str) -> Mode:
        try:
            mode = self.client.describe(name).mode
        except NotFoundError:
            return Mode() if self.client.trainers is None else Sync()
        if (self.client.trainers or 1) > 1 and mode.get("kind", "ASYNC") == "ASYNC":
            raise AlreadyExistsError(
                f"{name!r} exists and is asynchronous, so the {self.client.trainers} trainers would not "
                "step in sync. Give mode=paramd.Async() to go on that way. To start afresh, use "
                "another job, or `paramctl rm --all`"
            )
        return mode

    def _create(self, parameters: list[Tensor], config: OptimizerConfig) -> None:
        if self._mode is None:
            self._mode = self._default_mode(self._names[parameters[0]][0])
        tensors: list[Parameter | Alias] = []
        for parameter in parameters:
            first, *others = self._names[parameter]
            tensors.append(
                created := Parameter(first, parameter, optimizer=config, mode=self._mode)
            )
            tensors += [Alias(name, created) for name in others]
            self._versions[parameter] = parameter._version
        self.client.create_all(tensors)

    def _read_record(self) -> None:
        if saved := self.client.record(self._holder):
            self.steps, self.record = json.loads(saved)
        elif (info := self.client.describe(self._holder)).mode.get("kind") == "SYNC":
            self.steps = info.step

    def _pull(self, parameters: Iterable[Tensor]) -> None:
        out = {self._names[parameter][0]: parameter for parameter in parameters}
        self.client.pull_all(list(out), out=out)
        self._versions.update((parameter, parameter._version) for parameter in out.values())

    def pull(self) -> None:
        """Gives the model the cluster's present weights and buffers, as after a restore."""
        self._pull(list(self._versions))
        self._buffers.pull()

    def resume(self, scheduler: LRScheduler, steps: int | None = None) -> None:
        """Brings a new scheduler to where it stood: on by `steps`, or else by one for each step taken."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            for _ in range(self.steps if steps is None else steps):
                scheduler.step()

    def _rate(self, group: dict[str, Any], settings: dict[str, Any]) -> float | None:
        """None leaves the rate to the cluster, where an operator can set it."""
        for key, value in settings.items():
            if key != "lr" and group[key] != value:
                raise InvalidArgumentError(
                    f"{key} has changed from {value} to {group[key]}, but only lr can change. "
                    "Give OneCycleLR and CyclicLR cycle_momentum=False"
                )
        return (
            float(group["lr"]) if "initial_lr" in group or group["lr"] != settings["lr"] else None
        )

    def _gradient(self, parameter: Tensor) -> Tensor | tuple[Any, Tensor] | None:
        if getattr(self, "found_inf", False):
            return None
        table = self._tables.get(parameter)
        pending = table._pending() if table else None
        gradient = pending and pending[1] if table else parameter.grad
        if gradient is None:
            return None
        if (scale := getattr(self, "grad_scale", None)) is not None:
            gradient.div_(scale.to(gradient.device))
        if table and pending:
            table._sent = True
            return pending
        return gradient

    def step(
        self, closure: Callable[[], float] | None = None, *, record: Any = None, samples: int = 1
    ) -> Any:
        """Pushes every gradient, and gives the model the new weights.

        After a restore, or a shard's crash, it drops the batch, logs why, and goes on from the cluster's
        weights.

        Args:
            closure: as in `torch.optim`.
            record: anything small that JSON can hold, such as the position in the data. It is saved
                with the step, and is the `record` of this rank's optimizer when that starts again.
            samples: how many samples the gradients come from.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        gradients: dict[str, Any] = {self._holder: None}
        rates: dict[str, float] = {}
        out: dict[str, Tensor] = {}
        for group, settings in zip(self.param_groups, self._settings, strict=True):
            rate = self._rate(group, settings)
            for parameter in group["params"]:
                if not parameter.requires_grad and parameter.grad is None:
                    continue
                name = self._names[parameter][0]
                gradients[name] = self._gradient(parameter)
                if rate is not None:
                    rates[name] = rate
                if parameter in self._versions:
                    out[name] = parameter
        edited = {
            self._names[p][0]: p for p, version in self._versions.items() if p._version != version
        }
        saved = json.dumps([self.steps + 1, record]).encode()
        try:
            if edited:
                self.client.assign(edited)
            self.client.push_pull(
                gradients, out=out, pull=list(out), lr=rates, samples=samples, record=saved
            )
            self.steps, self.record = self.steps + 1, record
            self._buffers.push()
        except (RestoredError, DataLossError) as error:
            logger.warning("training goes on with the cluster's weights: %s", error)
            self._recover(error)
        finally:
            self._versions = {parameter: parameter._version for parameter in self._versions}
        return loss

    def _recover(self, error: Exception) -> None:
        self.pull()
        for table in self._tables.values():
            if self.client.describe(table.name).lost:
                raise error
        self._read_record()


def _move_to_shared_memory(parameters: list[Tensor]) -> None:
    """Lets shards on this host write new weights straight into the model."""
    movable = [
        p
        for p in parameters
        if p.is_cpu
        and p.is_contiguous()
        and p.dtype in (torch.float32, torch.float64)
        # Not one that is a view, or that other processes share already.
        and p.untyped_storage().nbytes() == p.nbytes
        and not p.untyped_storage().is_shared()
    ]
    for parameter, array in zip(movable, shared_arrays(movable), strict=True):
        parameter.data = torch.from_numpy(array).copy_(parameter.detach())


class _Buffers:
    """A model's buffers, such as batch-norm statistics. As under DistributedDataParallel, rank 0's count."""

    def __init__(self, client: Client, model: torch.nn.Module, prefix: str) -> None:
        self._client = client
        saved = model.state_dict().keys()
        # By owner, because moving a model, or assigning to a buffer, replaces the tensor.
        self._places = {
            prefix + name: (model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for name, _ in model.named_buffers()
            if name in saved
        }
        self._sent: dict[str, Tensor] = {}

    def _tensors(self) -> dict[str, Tensor]:
        return {name: getattr(*place) for name, place in self._places.items()}

    def create(self) -> None:
        self._client.create_all(Parameter(name, tensor) for name, tensor in self._tensors().items())

    def pull(self) -> None:
        tensors = self._tensors()
        self._client.pull_all(list(tensors), out=tensors)
        self._sent = {name: tensor.clone() for name, tensor in tensors.items()}

    def push(self) -> None:
        if self._client.rank:
            return
        changed = {
            name: tensor.clone()
            for name, tensor in self._tensors().items()
            if not torch.equal(tensor, self._sent[name].to(tensor))
        }
        if changed:
            self._client.assign(changed)
            self._sent.update(changed)
