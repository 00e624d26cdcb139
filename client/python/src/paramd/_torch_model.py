"""A model's tensors as the cluster has them, and the edits that are made to them in between."""

import collections
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import _arrays, _native
from ._client import Client
from ._errors import Error, NotFoundError, UnsupportedError
from ._torch_embedding import TableModule
from ._torch_table import TableStore, logger
from ._torch_weight import TableWeight

# What torch.compile and activation checkpointing add to the names of the modules that they wrap.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def real(tensor: Tensor) -> Tensor:
    """As in torch.optim, a complex number steps as a pair of real ones."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    return _native.checksums(
        [_arrays.to_numpy(real(tensor.detach()).contiguous()) for tensor in tensors]
    )


class Slot:
    """One dense parameter or buffer.

    Attributes:
        names: the first is that of the tensor on the cluster, and the others are its aliases.
        checksum: of the values that the cluster had when this process last heard.
    """

    def __init__(self, owner: dict[str, Any], key: str, is_buffer: bool) -> None:
        self.names: list[str] = []
        self.is_buffer = is_buffer
        self.checksum: int | None = None
        # Not the module itself, which must be free to go.
        self._owner, self._key = owner, key
        self._first: Tensor = owner[key]
        self._shape = self._first.shape

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor(self) -> Tensor:
        """Moving a model replaces its buffers, but an optimizer keeps its parameters."""
        tensor = self._owner.get(self._key, self._first) if self.is_buffer else self._first
        if tensor is None or tensor.shape != self._shape:
            raise UnsupportedError(
                f"{self.name!r} has changed its shape from {list(self._shape)}, and a tensor on "
                "the cluster keeps its own. Give it its final shape before creating the "
                "optimizer, or register a buffer that grows with persistent=False"
            )
        return tensor

    def check_not_replaced(self) -> None:
        if not self.is_buffer and self._owner.get(self._key, self._first) is not self._first:
            raise UnsupportedError(
                f"the parameter {self.name!r} has been replaced by another, which neither the "
                "optimizer nor the cluster has. Copy the values into it instead, as "
                "load_state_dict does without assign=True, or create a new optimizer"
            )


def _find_slots(model: torch.nn.Module, prefix: str, keeps_wrappers: bool) -> list[Slot]:
    slots: dict[int, Slot] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            raise UnsupportedError(
                "paramd takes the place of DistributedDataParallel, so give it the model without that wrapper"
            )
        parts = [
            part for part in path.split(".") if part and (keeps_wrappers or part not in _WRAPPERS)
        ]
        for owner in (module._parameters, module._buffers):
            for key, tensor in owner.items():
                if (
                    tensor is None
                    or isinstance(tensor, TableWeight)
                    or key in module._non_persistent_buffers_set
                ):
                    continue
                name = prefix + ".".join([*parts, key])
                if (
                    torch.nn.parameter.is_lazy(tensor)
                    or tensor.is_meta
                    or tensor.is_quantized
                    or tensor.layout != torch.strided
                ):
                    raise UnsupportedError(
                        f"{name!r} is lazy, sparse, quantized or on the meta device. Give it dense "
                        "values before creating the optimizer, as a first forward pass does for a "
                        "lazy module"
                    )
                is_buffer = owner is module._buffers
                slots.setdefault(id(tensor), Slot(owner, key, is_buffer)).names.append(name)
    return list(slots.values())


def find_slots(model: torch.nn.Module, prefix: str, existing: Iterable[str]) -> list[Slot]:
    """Names are those of the `state_dict` without wrappers, unless the job has been stored with them."""
    plain, wrapped = (_find_slots(model, prefix, keeps) for keeps in (False, True))
    existing = set(existing)
    return wrapped if wrapped and all(slot.name in existing for slot in wrapped) else plain


def find_tables(model: torch.nn.Module) -> list[TableModule]:
    return [module for module in model.modules() if isinstance(module, TableModule)]


def pull(client: Client, model: torch.nn.Module, *, prefix: str = "") -> None:
    """Gives a model the cluster's present parameters and buffers, as for an evaluation.

    It creates and changes nothing, and so can be used beside a run that is training them.
    """
    existing = {info.name for info in client.list()}
    slots = find_slots(model, prefix, existing)
    if missing := [slot.name for slot in slots if slot.name not in existing]:
        raise NotFoundError(
            f"job {client.job!r} has no tensor {missing[0]!r}; check the job and the prefix"
        )
    out = {slot.name: real(slot.tensor.detach()) for slot in slots}
    client.pull_all(list(out), out=out)


class ModelLink:
    """Ties one model to its tensors on the cluster. All optimizers of the model share it.

    It lasts as long as the model does, so an edit after the end of training still reaches a snapshot,
    an export, or the cluster at exit. PyTorch does not count edits through `.data` or NumPy, so they
    are found by checksums.

    Attributes:
        claim: returns those of some edited names that this process is to assign, or None if it is no
            member of a round. The newest optimizer sets it.
        await_readers: returns once no other rank can be reading a table's rows. The same sets it.
        shared: other processes may step the tensors.
        phases: by name, how many optimizers of this process have had the tensor.
        undecided: the error to raise while it is open whether the model's or the cluster's values count.
    """

    _links: "weakref.WeakKeyDictionary[torch.nn.Module, dict[tuple[int, str], ModelLink]]" = (
        weakref.WeakKeyDictionary()
    )

    def __init__(self, client: Client) -> None:
        self.client = client
        self.slots: list[Slot] = []
        self.stores: list[TableStore] = []
        self.claim: Callable[[list[str]], list[str] | None] = lambda _: None
        self.await_readers: Callable[[], None] = lambda: None
        self.shared = False
        self.phases: collections.Counter[str] = collections.Counter()
        self.undecided: Error | None = None

    @classmethod
    def of(
        cls, client: Client, model: torch.nn.Module, prefix: str, existing: Iterable[str]
    ) -> "ModelLink":
        """Slots that are new have no checksum."""
        model = (
            getattr(model, "_orig_mod", model)
            if not any("_orig_mod" in name for name in existing)
            else model
        )
        links = cls._links.setdefault(model, {})
        if (link := links.get((id(client), prefix))) is None:
            link = links[id(client), prefix] = cls(client)
            client._writers.append(link.send_edits)
            weakref.finalize(model, link._end)
        known = {id(slot._first): slot for slot in link.slots if not slot.is_buffer}
        known_buffers = {slot.name: slot for slot in link.slots if slot.is_buffer}
        link.slots = [
            known.get(id(slot._first)) or known_buffers.get(slot.name) or slot
            for slot in find_slots(model, prefix, existing)
        ]
        link.stores = list(
            {id(table.weight.store): table.weight.store for table in find_tables(model)}.values()
        )
        return link

    def _end(self) -> None:
        self.client._writers.remove(self.send_edits)
        try:
            if self.client._usable and self.undecided is None:
                self.send_edits()
        except Error as error:
            logger.error("the model's last edits have not reached the cluster: %s", error)

    def pull(self, slots: Iterable[Slot]) -> None:
        slots = list(slots)
        out = {slot.name: real(slot.tensor.detach()) for slot in slots}
        self.client.pull_all(list(out), out=out)
        self.note_values(slots)

    @staticmethod
    def note_values(slots: list[Slot]) -> None:
        """The cluster has these values now."""
        for slot, checksum in zip(slots, checksums(slot.tensor for slot in slots), strict=True):
            slot.checksum = checksum

    def edited(self) -> list[Slot]:
        """As under DistributedDataParallel, only the buffers of rank 0 count."""
        slots = [
            slot
            for slot in self.slots
            if slot.checksum is not None and not (slot.is_buffer and self.client.rank)
        ]
        found = checksums(slot.tensor for slot in slots)
        return [
            slot for slot, checksum in zip(slots, found, strict=True) if checksum != slot.checksum
        ]

    def loaded_stores(self) -> list[TableStore]:
        return [
            store for store in self.stores if store.local is not None and not store.first_values
        ]

    def stored_checksums(self, slots: list[Slot]) -> list[int]:
        copies = {slot.name: torch.empty_like(real(slot.tensor.detach())) for slot in slots}
        self.client.pull_all(list(copies), out=copies)
        return checksums(copies.values())

    def _without_conflict(self, slots: list[Slot]) -> list[Slot]:
        """Leaves out the edits that another trainer has made already, and refuses any that would erase steps."""
        left = []
        edits = checksums(slot.tensor for slot in slots)
        for slot, stored, edit in zip(slots, self.stored_checksums(slots), edits, strict=True):
            if stored not in (slot.checksum, edit):
                raise UnsupportedError(
                    f"{slot.name!r} has been edited here, but other trainers have changed it since "
                    "this one read it, and the edit would erase their steps. Call "
                    "optimizer.pull() before the edit, and make it between two synchronous steps. "
                    "Under another mode, send a difference with client.add"
                )
            left += [slot] * (stored != edit)
        return left

    def send(self, edited: list[Slot], also: Iterable[str] = (), behind: bool = False) -> set[str]:
        """Assigns edited tensors and loaded tables, once among all ranks.

        Returns those of the names in `also` that this process is to write. It is `behind` if rounds may
        have gone on without it.
        """
        stores = self.loaded_stores()
        buffers = [slot for slot in edited if slot.is_buffer]
        parameters = [slot for slot in edited if not slot.is_buffer]
        names = [*(slot.name for slot in parameters), *(store.name for store in stores), *also]
        if not names and not buffers:
            return set()
        granted = self.claim(names) if self.shared else names
        own = set(names if granted is None else granted)
        parameters = [slot for slot in parameters if slot.name in own]
        if self.shared and (granted is None or behind):
            parameters = self._without_conflict(parameters)
        if assigned := {slot.name: real(slot.tensor.detach()) for slot in parameters + buffers}:
            self.client.assign(assigned)
        self.note_values(edited)
        for store in stores:
            store.send() if store.name in own else store.drop_local()
        return own

    def send_edits(self) -> None:
        if not self.phases:
            return  # No optimizer has been allowed to have these tensors.
        if self.undecided:
            raise self.undecided
        for slot in self.slots:
            slot.check_not_replaced()
        self.await_readers()
        self.send(self.edited())

    def move_to_shared_memory(self, slots: Iterable[Slot]) -> None:
        """Lets shards on this host write new weights straight into the model."""
        movable = [slot.tensor for slot in slots if _can_move(slot.tensor)]
        for parameter, array in zip(movable, _arrays.shared_arrays(movable), strict=True):
            parameter.data = torch.from_numpy(array).copy_(parameter.detach())


def _can_move(parameter: Tensor) -> bool:
    if not (
        parameter.is_cpu
        and parameter.is_contiguous()
        and parameter.dtype in (torch.float32, torch.float64)
    ):
        return False
    storage = parameter.untyped_storage()
    # A view, or a state_dict that was taken earlier, must go on seeing the parameter's values. The two
    # users are the parameter and `storage`.
    alone = torch._C._storage_Use_Count(storage._cdata) <= 2
    return (
        alone
        and storage.resizable()
        and storage.nbytes() == parameter.nbytes
        and not storage.is_shared()
    )
