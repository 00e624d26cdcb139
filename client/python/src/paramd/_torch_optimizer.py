"""The optimizer that steps a model's parameters on the cluster."""

import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from . import _torch_snapshot
from ._client import Client
from ._config import Mode, OptimizerConfig
from ._errors import DataLossError, RestoredError, UnsupportedError
from ._torch_catalog import Catalog, choose_mode
from ._torch_groups import Group, config_of, defaults_of
from ._torch_model import ModelLink, find_tables
from ._torch_position import Position
from ._torch_run import Attendance
from ._torch_start import Resume, Start
from ._torch_state import ClusterState, regroup
from ._torch_step import Entries, Stepper
from ._torch_table import logger
from ._torch_weight import TableWeight

_open: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


class _Uncast:
    """Keeps torch.optim from casting a loaded state, and with it a table's ids, to the parameter's type."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = {
            key: value.clone() if isinstance(value, Tensor) else value
            for key, value in state.items()
        }


class Optimizer(torch.optim.Optimizer):
    """Steps a model on the cluster, and keeps the model's weights up to date.

    In a new job, the values of rank 0's model become the cluster's. Every other rank, and every later run,
    takes the cluster's. Parameters and buffers get the names of the model's `state_dict`.

    Args:
        client: the trainer's connection.
        model: its `Embedding` and `EmbeddingBag` modules step too, each with its own optimizer.
        optimizer: such as `paramd.Adam(lr=1e-3)`. If the cluster has another, this takes its place.
        params: parameters or parameter groups, as `torch.optim` takes them. By default all of the
            model's. A table that shares a group with other parameters gets its own, after the others.
        mode: of the parameters and, unless they have their own, the tables. By default `Sync` for several
            trainers, as under torchrun. A lone trainer takes the mode that the cluster has.
        prefix: goes before each name, so that a job can hold several models.
        clip_norm: scales the gradient down to this L2 norm, taken over all tensors. With several ranks
            that is the norm of their mean, as under DistributedDataParallel.
        resume: what counts if the job has the tensors already. By default, or if True, the run goes on
            from the cluster's weights, state and step. "weights" keeps the weights that match and their
            state, and begins at step 0. False replaces them with the model's, as if the job were new.
        share: allows a second run to train the same tensors, or a model that only partly matches.
        local_gradients: allows each of several ranks to change its own gradients before the step.

    Attributes:
        grad_norm: with `clip_norm`, the norm that the last step's gradient had.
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
        clip_norm: float | None = None,
        resume: Resume = None,
        share: bool = False,
        local_gradients: bool = False,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(
                "give the model itself, which names the parameters; groups go in params="
            )
        if not isinstance(optimizer, OptimizerConfig):
            raise TypeError(
                "the optimizer must be one of paramd's, such as paramd.Adam(lr=1e-3). To give a model the "
                "cluster's weights without training it, use paramd.torch.pull"
            )
        if resume not in (None, True, False, "weights"):
            raise ValueError(f'resume is {resume!r}; it must be True, False or "weights"')
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm is {clip_norm}; it must be above 0")
        self.client = client
        self.grad_norm: float | None = None
        self._model, self._config, self._prefix = model, optimizer, prefix
        self._groups: list[Group] = []
        self._entries: Entries = []
        # The parameters of each group as the user has given it.
        self._given: list[list[Tensor]] = []
        # The groups of tables, until all that the constructor has been given are in.
        self._held_back: list[tuple[dict[str, Any], Group]] | None = []
        self._cluster_state = ClusterState(client)
        existing = {info.name: info for info in client.list()}
        self._link = ModelLink.of(client, model, prefix, existing)
        super().__init__(model.parameters() if params is None else params, defaults_of(optimizer))
        held_back, self._held_back = self._held_back, None
        for settings, group in held_back:
            self._append(settings, group)
        if not self._groups:
            raise ValueError("the optimizer has no parameters")
        holder = min(self._groups, key=lambda group: group.table is not None).names[0]
        self._catalog = Catalog(self._link, choose_mode(client, mode, existing.get(holder), share))
        self._describe_tables()
        self._position = Position(client, holder)
        names = [name for group in self._groups for name in group.names]
        attendance = Attendance(
            client, names, share, phase=max(self._link.phases[name] for name in names)
        )
        self._stepper = Stepper(
            self._link,
            self._catalog,
            self._position,
            self._cluster_state,
            attendance,
            self._groups,
            self._entries,
            share,
            clip_norm,
            local_gradients,
        )
        self._start(attendance, names, resume, share)

    def _start(self, attendance: Attendance, names: list[str], resume: Resume, share: bool) -> None:
        link = self._link
        self._replace_earlier(names)
        under_way = attendance.enter()
        self._closer = weakref.finalize(self, self._stepper.end)
        try:
            start = Start(link, self._catalog, self._groups, self._position, resume, share)
            self._cluster_state.reset(
                start.take_tensors(attendance, under_way, self._stepper.in_sync)
            )
            self._restore_rates()
            link.phases.update(names)
            for store in link.stores:
                store.loaded = store.loaded_with_model = False
                store.attended, store.shared = True, link.shared
            link.move_to_shared_memory(slot for group in self._groups for slot in group.slots)
            self._stepper.begin()
            attendance.announce_ready()
        except BaseException:
            self._closer()
            raise
        _open.add(self)

    def _replace_earlier(self, names: list[str]) -> None:
        """A parameter has one state on the cluster, so an earlier optimizer of the same ones ends here."""
        parameters = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        if any(
            other._link is not self._link and other._position.holder in names for other in _open
        ):
            gc.collect()  # One that is no longer in use leaves its tensors when it is collected.
        for other in list(_open):
            if other._link is self._link and any(
                id(p) in parameters for group in other.param_groups for p in group["params"]
            ):
                other.close()

    def _describe_tables(self) -> None:
        for module in find_tables(self._model):
            if module.client is not self.client:
                raise UnsupportedError(
                    f"the table {module.name!r} is a copy, or has another client than the "
                    "optimizer. Build the model with this client, and give it the other's "
                    "state_dict"
                )
            if (
                module.optimizer is not None
                and self._catalog.tables.setdefault(module.name, module.table) != module.table
            ):
                raise UnsupportedError(
                    f"two modules define the table {module.name!r} in different ways. Give both "
                    "the same arguments"
                )

    def _restore_rates(self) -> None:
        for index, configured, rate in self._position.facts.get("rates", []):
            if index < len(self.param_groups) and self.param_groups[index]["lr"] == configured:
                self.param_groups[index]["lr"] = rate

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Creates or attaches to more of the model's parameters."""
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters must be in an ordered collection, not in a set")
        items = [given] if isinstance(given, Tensor) else list(given)
        parameters = [item[1] if isinstance(item, tuple) else item for item in items]
        if self._held_back is None:
            self._catalog.refresh()
            ModelLink.of(self.client, self._model, self._prefix, self._catalog.existing)
            self._describe_tables()
        slots = {id(slot.tensor): slot for slot in self._link.slots if not slot.is_buffer}
        modules = {id(module.weight): module for module in find_tables(self._model)}
        if not all(id(parameter) in slots or id(parameter) in modules for parameter in parameters):
            raise ValueError(
                "a parameter is not one of the model's, and so has no name. Register it in the model first"
            )
        first = len(self._groups)
        settings = {key: value for key, value in param_group.items() if key != "params"}
        dense = [
            item
            for item, parameter in zip(items, parameters, strict=True)
            if id(parameter) in slots
        ]
        if dense:
            own = [slots[id(parameter)] for parameter in parameters if id(parameter) in slots]
            self._append(
                settings | {"params": dense}, Group(config_of(settings, self._config), own)
            )
        for item, parameter in zip(items, parameters, strict=True):
            if (
                isinstance(parameter, TableWeight)
                and (config := modules[id(parameter)].optimizer) is not None
            ):
                group = Group(
                    config_of(settings, config), table=parameter, own=config, implied=bool(dense)
                )
                entry = defaults_of(config) | settings | {"params": [item]}
                if dense and self._held_back is not None:
                    self._held_back.append((entry, group))
                else:
                    self._append(entry, group)
        self._given.append(parameters)
        if self._held_back is None:
            self._catalog.match(self._groups[first:])
            self._link.pull(slot for slot in self._link.slots if slot.checksum is None)
            self._stepper.begin()

    def _append(self, entry: dict[str, Any], group: Group) -> None:
        # A table's group has the keys of its own kind of optimizer alone.
        defaults, self.defaults = self.defaults, self.defaults if group.table is None else {}
        try:
            super().add_param_group(entry)
        finally:
            self.defaults = defaults
        # Schedulers that cycle the momentum expect it in every group.
        entry |= {
            key: defaults[key]
            for key in ("betas", "momentum")
            if key in defaults and key not in entry
        }
        self._groups.append(group)
        for parameter, name in zip(entry["params"], group.names, strict=True):
            self._cluster_state.add(parameter, name, group)

    @property
    def param_groups(self) -> Entries:
        """It stays one list, so that a last change reaches the cluster once the optimizer has gone."""
        return self._entries

    @param_groups.setter
    def param_groups(self, entries: Entries) -> None:
        self._entries[:] = entries

    @property  # type: ignore[override]
    def state(self) -> ClusterState:
        return self._cluster_state

    @state.setter
    def state(self, states: dict[Tensor, Any]) -> None:
        if states is not self._cluster_state and self._held_back is None:
            self._cluster_state.clear()
            self._cluster_state.update(states)

    @property
    def steps(self) -> int:
        """The steps of the run over all its starts. In a synchronous mode all ranks agree on it."""
        return self._settled_position().steps

    @property
    def record(self) -> Any:
        """What this rank's last `step` was given as `record`."""
        return self._settled_position().record

    def _settled_position(self) -> Position:
        if self._link.undecided:
            raise self._link.undecided
        return self._position

    def pull(self) -> None:
        """Gives the model the cluster's present weights and buffers, in place of any edits."""
        self._link.pull(self._link.slots)
        self._link.undecided = None
        self._cluster_state.forget()
        for store in self._link.stores:
            store.drop_local()

    def resume(self, scheduler: LRScheduler, steps: int | None = None) -> None:
        """Brings a new scheduler to where it stood, or on by `steps`, and from now on saves where it stands.

        Call it on every start, for each scheduler in the same order.
        """
        self._settled_position().resume(scheduler, steps)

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
        if not self._closer.alive:
            raise UnsupportedError(
                "this optimizer has been closed, or a newer one has its parameters. A parameter "
                "has one optimizer at a time"
            )
        if len(self.param_groups) != len(self._groups):
            raise UnsupportedError(
                "param_groups has been changed by hand; use add_param_group, or create a new optimizer"
            )
        self._settled_position()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        try:
            self.grad_norm = self._stepper.step(self._config, record, samples, scale, overflow)
        except (RestoredError, DataLossError) as error:
            logger.warning("training goes on with the cluster's weights: %s", error)
            self._take_restored()
            if any(self.client.describe(store.name).lost for store in self._link.stores):
                raise
        return loss

    def _take_restored(self) -> None:
        self.pull()
        self._position.read(self._stepper.in_sync)
        self._stepper.begin()

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in the layout of `torch.optim`. That of a table also has its `ids`."""
        self._cluster_state.read_all()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replaces the cluster's state with one of this class or of `torch.optim`, or restores a `checkpoint`."""
        if "snapshot" in state_dict:
            self._restore(state_dict)
            return

        def prepare(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            saved = regroup(saved, self._given, self.param_groups)
            return saved | {"state": {key: _Uncast(state) for key, state in saved["state"].items()}}

        # It comes after the user's own hooks.
        with self.register_load_state_dict_pre_hook(prepare):
            super().load_state_dict(state_dict)

    def __setstate__(self, loaded: dict[str, Any]) -> None:
        states = {parameter: uncast.state for parameter, uncast in loaded["state"].items()}
        for entry, group in zip(loaded["param_groups"], self._groups, strict=True):
            group.check_loaded(entry)
            for parameter in entry["params"]:
                self._cluster_state.check(parameter, states.get(parameter, {}))
        self._take_groups(loaded["param_groups"])
        for entry in self.param_groups:
            self._cluster_state.update(
                {parameter: states.get(parameter, {}) for parameter in entry["params"]}
            )
        self._link.undecided = None
        if self._cluster_state.changed():
            counts = [int(state["step"]) for state in states.values() if "step" in state]
            self._position.start_era(
                max(counts, default=self._position.steps if "sgd" in self._config else 0)
            )
        # Among several ranks it waits for the next step, when none of them is still reading.
        if not self._link.shared:
            self._stepper.send_changes()
            self._position.write()

    def _take_groups(self, entries: list[dict[str, Any]]) -> None:
        self.param_groups = [
            defaults_of(group.config) | entry
            for group, entry in zip(self._groups, entries, strict=True)
        ]

    def checkpoint(self, name: str) -> dict[str, Any]:
        """Saves a snapshot of the job, in place of any of that name, and returns a small dict that refers to it.

        `load_state_dict` restores from that dict the weights, the state and the position, on any size of table.
        """
        return _torch_snapshot.save(self.client, name, self.param_groups)

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        _torch_snapshot.restore(
            checkpoint,
            self._link,
            self._prefix,
            self._position.holder,
            self._stepper.await_other_ranks,
        )
        self._take_groups(
            [
                saved | {"params": entry["params"]}
                for saved, entry in zip(checkpoint["param_groups"], self.param_groups, strict=True)
            ]
        )
        self._take_restored()

    def close(self) -> None:
        """Sends any edits, and leaves the tensors to another run. It also happens at exit."""
        self._closer()
        _open.discard(self)

    def __getstate__(self) -> NoReturn:
        raise UnsupportedError(
            "an optimizer of paramd cannot be pickled or copied. Save its state_dict() instead"
        )
