import builtins
import collections
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike

from . import _native
from ._admin import Admin
from ._config import Initializer, Mode, OptimizerConfig
from ._errors import InvalidArgumentError
from ._future import Future
from ._tables import Tables
from ._tensors import Alias, Parameter, StaleGradient, Table, TensorInfo, Version, to_json

type Gradients = Mapping[str, Any]
"""By name: an array, a pair of ids and rows for a table, or None for no gradient this time."""
type Wanted = Iterable[str] | Mapping[str, Any]
"""Names, or by name the ids of a table's rows and None for a dense parameter."""
type Rates = float | dict[str, float] | None


_TRANSPORTS = ("auto", "tcp", "grpc")


def _from_environment(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if text and not text.isdecimal():
        raise InvalidArgumentError(f"the variable {name} is {text!r}; it must be a whole number")
    return int(text) if text else None


def rejoins() -> bool:
    """Whether paramd.run has started this trainer again, in a run that has gone on without it."""
    return bool(_from_environment("PARAMD_REJOIN"))


def _outputs(wanted: Wanted, out: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(wanted, Mapping):
        wanted = dict.fromkeys([wanted] if isinstance(wanted, str) else wanted)
    out = out or {}
    if unknown := out.keys() - wanted.keys():
        raise InvalidArgumentError(f"out has {unknown.pop()!r}, which is not pulled")
    return {
        name: out.get(name) if ids is None else (ids, out.get(name)) for name, ids in wanted.items()
    }


def _replies(
    gradients: Gradients, pull: Wanted | None, out: Mapping[str, Any] | None
) -> dict[str, Any]:
    if pull is not None:
        return _outputs(pull, out)
    outputs = dict.fromkeys(gradients)
    outputs.update(out or ())
    if tuple in map(type, gradients.values()):
        for name, gradient in gradients.items():
            if isinstance(gradient, tuple):
                outputs[name] = (gradient[0], outputs[name])
    return outputs


def _inputs(name: str | Mapping[str, Any], values: Any, ids: Any) -> dict[str, Any]:
    if not isinstance(name, str):
        return dict(name)
    # A tuple would be taken for ids and rows.
    values = builtins.list(values) if isinstance(values, tuple) else values
    return {name: values if ids is None else (ids, values)}


class Client(Admin, Tables):
    """One trainer's connection to a cluster. It is thread-safe, and releases the GIL in every call.

    Arrays are NumPy arrays, torch tensors or lists, and ids are of any integer type and shape. What is
    contiguous, on the CPU and of the tensor's type is not copied. Failures raise `paramd.Error`.
    After a KeyboardInterrupt a push that had been sent is kept, and finished before the next.

    Args:
        address: any shard's HOST:PORT. By default PARAMD_ENDPOINT, or else 127.0.0.1:7400.
        job: the namespace. By default PARAMD_JOB, or else "default".
        name: names the trainer in errors, logs and snapshots. By default HOST:PID.
        credentials: a directory with ca.crt, a token, and tls.crt and tls.key for mutual TLS. By
            default PARAMD_CREDENTIALS.
        rank: which trainer this is. By default RANK, which torchrun sets.
        trainers: how many the first round waits for. By default WORLD_SIZE, or else 1.
        timeout: the seconds that a call tries, through restarts and waits. By default 600.
        connect_timeout: the seconds to wait for the cluster to come up. By default 30.
        transport: "auto" uses shared memory to a shard on this host. "tcp" rules that out, and "grpc"
            sends everything by gRPC.
        gradient_encoding: "bfloat16", "float16" or "int8" sends float32 gradients in fewer bytes.
        weight_encoding: "bfloat16" or "float16" does the same for the weights that come back.
        log: gets the client's few log lines. By default they go to standard error.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        job: str | None = None,
        name: str | None = None,
        credentials: str | os.PathLike[str] | None = None,
        rank: int | None = None,
        trainers: int | None = None,
        timeout: float | None = None,
        connect_timeout: float | None = None,
        transport: Literal["auto", "tcp", "grpc"] = "auto",
        gradient_encoding: Literal["bfloat16", "float16", "int8"] | None = None,
        weight_encoding: Literal["bfloat16", "float16"] | None = None,
        log: Callable[[str], object] | None = None,
    ) -> None:
        self.rank = _from_environment("RANK") if rank is None else rank
        self.trainers = _from_environment("WORLD_SIZE") if trainers is None else trainers
        if transport not in _TRANSPORTS:
            raise InvalidArgumentError(
                f"transport is {transport!r}; it must be one of {_TRANSPORTS}"
            )
        settings = {
            "transport": _TRANSPORTS.index(transport),
            "gradient_encoding": gradient_encoding,
            "weight_encoding": weight_encoding,
            "job": os.environ.get("PARAMD_JOB") or None if job is None else job,
            "name": name,
            "credentials": None if credentials is None else os.fspath(credentials),
            "rank": self.rank,
            # The others are under way, or have finished, so there is nobody to gather.
            "trainers": None if rejoins() else self.trainers,
            "timeout": timeout,
            "connect_timeout": connect_timeout,
        }
        address = address or os.environ.get("PARAMD_ENDPOINT") or _native.DEFAULT_ADDRESS
        self._connection = _native.Connection(address, settings, log)
        self._futures: collections.deque[Future[Any]] = collections.deque()
        self._writers = []
        self._pauses = 0
        self._log = log or (lambda line: print(f"paramd: {line}", file=sys.stderr, flush=True))
        self._pid = os.getpid()
        self.job = self._connection.job()
        """The namespace."""
        self._finalizer = weakref.finalize(self, self._connection.close)
        self.stale: builtins.list[StaleGradient] = []
        """The gradients of the last `push_pull` that were dropped or damped."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None:
            self.close()
        self._finalizer()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> str:
        raise TypeError("a paramd.Client cannot be pickled; connect one in each process")

    @property
    def _usable(self) -> bool:
        """False once it is closed, and in a forked child."""
        return self._finalizer.alive and os.getpid() == self._pid

    @property
    def trainer_id(self) -> int:
        """As snapshots and the daemon's log show it."""
        return self._connection.trainer_id()

    def create(
        self,
        name: str,
        values: Any = None,
        *,
        optimizer: OptimizerConfig | None = None,
        mode: Mode | None = None,
        shape: Iterable[int] | None = None,
        init: Initializer | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        """Creates a dense `Parameter` or, if it exists, attaches to it and keeps its values."""
        shape = None if shape is None else tuple(shape)
        self.create_all(
            [
                Parameter(
                    name,
                    values,
                    optimizer=optimizer,
                    mode=mode,
                    shape=shape,
                    init=init,
                    dtype=dtype,
                )
            ]
        )

    def create_table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: OptimizerConfig | None = None,
        mode: Mode | None = None,
        init: Initializer | None = None,
        dtype: DTypeLike = np.float32,
        admit_after: int = 0,
        expire_after: int = 0,
    ) -> None:
        """Creates a `Table` or, if it exists, attaches to it and keeps its rows."""
        self.create_all(
            [
                Table(
                    name,
                    dim,
                    optimizer=optimizer,
                    mode=mode,
                    init=init,
                    dtype=dtype,
                    admit_after=admit_after,
                    expire_after=expire_after,
                )
            ]
        )

    def create_all(self, tensors: Iterable[Parameter | Table | Alias]) -> None:
        """Creates or attaches to many tensors, in the time of one. The first creator wins."""
        self._connection.create([tensor._native() for tensor in tensors])

    def pull(
        self, name: str, ids: Any = None, *, out: Any = None, missing: float | None = None
    ) -> Any:
        """Returns a dense parameter, or a table's row for each id: in `out`, or in a new NumPy array.

        An id without a row reads as its initial row, or else has `missing` in every element.
        """
        if missing is not None:
            wanted = {name: out if ids is None else (ids, out)}
            return self._connection.pull_with(wanted, missing, False)[0][name]
        return self._connection.push_pull(
            {}, {name: out if ids is None else (ids, out)}, None, 1, None
        )[0][name]

    def pull_all(self, wanted: Wanted, *, out: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Reads several tensors in one trip."""
        return self._connection.push_pull({}, _outputs(wanted, out), None, 1, None)[0]

    def pull_versioned(
        self,
        name: str,
        ids: Any = None,
        *,
        out: Any = None,
        at_least: int = 0,
        have: Version | None = None,
    ) -> tuple[Any, Version]:
        """As `pull`, once the tensor's version number is `at_least` so high. Also returns the version.

        `have` tells that `out` holds that version already. If it is still current, nothing is sent.
        """
        if have is not None and out is None:
            raise InvalidArgumentError("have needs the array that holds that version, as out")
        outputs, *version = self._connection.pull_versioned(
            {name: out if ids is None else (ids, out)}, at_least, have
        )
        return outputs[name], Version(*version)

    def push(
        self,
        gradients: Gradients,
        *,
        lr: Rates = None,
        samples: int = 1,
        record: bytes | None = None,
    ) -> builtins.list[StaleGradient]:
        """Takes one optimizer step for each tensor, and returns the gradients that came too late.

        Args:
            gradients: by name, an array; for a table, a tuple of ids and rows; or None for no
                gradient this time, so that other trainers do not wait for one.
            lr: replaces the optimizer's rate and schedule, for all tensors or by name.
            samples: how many samples the gradients come from.
            record: up to 8 KiB to keep with the first tensor, for `record` to return.
        """
        inputs = gradients if isinstance(gradients, dict) else dict(gradients)
        stale = self._connection.push_pull(inputs, {}, lr, samples, record)[1]
        return [StaleGradient(*gradient) for gradient in stale]

    def push_pull(
        self,
        gradients: Gradients,
        *,
        out: Mapping[str, Any] | None = None,
        pull: Wanted | None = None,
        lr: Rates = None,
        samples: int = 1,
        record: bytes | None = None,
    ) -> dict[str, Any]:
        """As `push`, and returns new weights in the same trip: of `pull`, or else of what is pushed.

        `out` has arrays to fill in place, by name. Gradients that came too late are left in `stale`.
        """
        inputs = gradients if isinstance(gradients, dict) else dict(gradients)
        outputs, stale = self._connection.push_pull(
            inputs, _replies(inputs, pull, out), lr, samples, record
        )
        self.stale = [StaleGradient(*gradient) for gradient in stale]
        return outputs

    def _start[T](
        self, select: Callable[[dict[str, Any], builtins.list[StaleGradient]], T], *arguments: Any
    ) -> Future[T]:
        self._reap(wait=False)
        future = Future(self._connection.start(*arguments), select)
        self._futures.append(future)
        return future

    def _reap(self, wait: bool) -> None:
        """Raises the error of an asynchronous call whose result nobody has asked for."""
        while self._futures and (wait or self._futures[0].done()):
            if not self._futures[0]._observed:
                self._futures[0].result()
            self._futures.popleft()

    def pull_async(self, name: str, ids: Any = None, *, out: Any = None) -> Future[Any]:
        """As `pull`, in order with the other asynchronous calls."""
        return self._start(
            lambda outputs, _: outputs[name],
            {},
            {name: out if ids is None else (ids, out)},
            None,
            1,
            None,
        )

    def push_async(
        self,
        gradients: Gradients,
        *,
        lr: Rates = None,
        samples: int = 1,
        record: bytes | None = None,
    ) -> Future[builtins.list[StaleGradient]]:
        """As `push`. If nobody asks for its result, a later asynchronous call or `flush` raises its error."""
        return self._start(lambda _, stale: stale, dict(gradients), {}, lr, samples, record)

    def push_pull_async(
        self,
        gradients: Gradients,
        *,
        out: Mapping[str, Any] | None = None,
        pull: Wanted | None = None,
        lr: Rates = None,
        samples: int = 1,
        record: bytes | None = None,
    ) -> Future[dict[str, Any]]:
        """As `push_pull`, in order with the other asynchronous calls."""
        return self._start(
            lambda outputs, _: outputs,
            dict(gradients),
            _replies(gradients, pull, out),
            lr,
            samples,
            record,
        )

    def assign(
        self,
        name: str | Mapping[str, Any],
        values: Any = None,
        *,
        ids: Any = None,
        reset_state: bool = False,
    ) -> None:
        """Sets the weights of one tensor, or of several as `push` takes them, in one push."""
        self._connection.assign(_inputs(name, values, ids), reset_state)

    def add(self, name: str | Mapping[str, Any], values: Any = None, *, ids: Any = None) -> None:
        """Adds to weights of any type, without the optimizer."""
        self._connection.add(_inputs(name, values, ids))

    def alter(
        self,
        name: str,
        *,
        optimizer: OptimizerConfig | None = None,
        mode: Mode | None = None,
        expire_after: int | None = None,
        init: Initializer | None = None,
    ) -> None:
        """Changes what is given of a tensor's definition, on all shards at the same step.

        The weights and the step count stay, and so does each array of state that both optimizers have.
        Other trainers go on undisturbed. `expire_after` and `init` are for a table.
        """
        if expire_after is not None and expire_after < 0:
            raise InvalidArgumentError(f"expire_after is {expire_after}; it must be 0 or more")
        changes = {"optimizer": optimizer, "mode": mode, "expire_after": expire_after, "init": init}
        self._alter({name: changes})

    def _alter(self, changes: Mapping[str, Mapping[str, Any]]) -> None:
        if changes:
            self._connection.alter([to_json({"name": name, **changes[name]}) for name in changes])

    def describe(self, name: str) -> TensorInfo:
        """Returns a tensor's definition and counts."""
        return TensorInfo._parse(self._connection.describe(name))

    def list(self) -> builtins.list[TensorInfo]:
        """Describes every tensor of the job, by name."""
        return [TensorInfo._parse(info) for info in self._connection.list()]

    def remove(self, name: str) -> None:
        """Removes a tensor from all shards."""
        self._connection.remove(name)

    def accept_loss(self, table: str) -> None:
        """Makes a table that a shard has lost usable again. Its lost rows start afresh."""
        self._connection.accept_loss(table)

    def record(self, name: str) -> bytes | None:
        """Returns the newest record that this rank has pushed with `name` as its first tensor."""
        return self._connection.record(name)

    def pause(self) -> None:
        """Lets rounds go on without this trainer until its next push. Otherwise they wait for it."""
        self._reap(wait=True)
        self._pauses += 1
        self._connection.pause()

    def flush(self) -> None:
        """Waits for asynchronous calls, and finishes a push that has timed out or was interrupted.

        Raises `DataLossError` if a crash has lost pushes, and no other call has said so yet.
        """
        self._reap(wait=True)
        self._send_edits()
        self._connection.flush()

    def close(self) -> None:
        """As `flush`, but gives a push that has timed out two seconds only. Then leaves the rounds.

        It also happens at exit, where a failure is logged.
        """
        try:
            if self._usable:
                self._reap(wait=True)
                self._send_edits()
                self._connection.finish()
        finally:
            self._finalizer()
