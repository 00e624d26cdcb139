"""A cluster of a script's own."""

import json
import os
import shutil
import subprocess
import sys
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from ._client import Client
from ._errors import DeadlineExceededError, Error, InvalidArgumentError, NotFoundError


def _daemon() -> str:
    """A wheel carries it, and a conda package puts it beside the interpreter."""
    places = [
        Path(__file__).parent / "bin",
        Path(sys.executable).parent,
        os.environ.get("PATH", ""),
    ]
    program = shutil.which("paramd", path=os.pathsep.join(map(str, places)))
    if program is None:
        raise NotFoundError("the program paramd is not on PATH")
    return program


def _stop(keeper: subprocess.Popen[str], owner: int) -> None:
    if os.getpid() == owner and (failure := keeper.communicate("stop\n")[0].strip()):
        raise Error(failure)


class LocalCluster:
    """Daemons on this host. They end with `close`, a `with` block or the process, even if that is killed.

    Attributes:
        endpoint: the address for `paramd.Client`.
        directory: has each shard's data and log.
    """

    def __init__(
        self, shards: int, data_dir: str | os.PathLike[str] | None, flags: Sequence[str]
    ) -> None:
        if not 1 <= shards <= 1024:
            raise InvalidArgumentError(f"shards is {shards}; it must be from 1 to 1024")
        settings = {
            "program": _daemon(),
            "shards": shards,
            "data_dir": None if data_dir is None else os.path.abspath(data_dir),
            "flags": list(flags),
            "parent": os.getpid(),
        }
        # Variables that describe another cluster must not reach this one.
        environment = {
            name: text for name, text in os.environ.items() if not name.startswith("PARAMD_")
        }
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [str(Path(__file__).parent.parent), environment.get("PYTHONPATH")])
        )
        # In a session of its own, it is spared the Ctrl-C that interrupts a notebook's cell.
        keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "paramd._keeper", json.dumps(settings)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
            start_new_session=True,
        )
        self._finalizer = weakref.finalize(self, _stop, keeper, os.getpid())
        # A caller may well keep nothing but the endpoint.
        _running.add(self)
        try:
            assert keeper.stdout is not None
            if not (line := keeper.stdout.readline()):
                raise Error("the daemons could not be started; standard error says why")
            started = json.loads(line)
            self.endpoint: str = started["addresses"][0]
            self.directory = Path(started["directory"])
            while not self._serves():
                if keeper.poll() is not None:
                    raise Error("the daemons have ended")
        except BaseException:
            self.close()
            raise

    def _serves(self) -> bool:
        try:
            with self.client(connect_timeout=0.2, timeout=1, log=len) as client:
                client.list()
        except DeadlineExceededError:
            return False
        return True

    def client(self, **options: Any) -> Client:
        """Returns a `paramd.Client` of this cluster."""
        return Client(self.endpoint, credentials="", **options)

    def close(self) -> None:
        """Stops the daemons. With a `data_dir` they write their state, and a failure to do so raises."""
        _running.discard(self)
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


_running: set[LocalCluster] = set()


def local(
    shards: int = 1, *, data_dir: str | os.PathLike[str] | None = None, flags: Sequence[str] = ()
) -> LocalCluster:
    """Starts a cluster on this host, and returns once it serves.

    Args:
        shards: how many daemons.
        data_dir: keeps the state, for a later cluster of as many shards. Without it, all is deleted at the end.
        flags: for each daemon, such as `["--max-memory=4GiB"]`.
    """
    return LocalCluster(shards, data_dir, flags)
