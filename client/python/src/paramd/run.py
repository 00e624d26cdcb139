"""Starts the trainers of one run, and shards for them unless it is given an endpoint.

    python -m paramd.run --trainers 4 train.py --epochs 3

A trainer that dies is started again while the others go on. Each finds the cluster, its rank and the
number of trainers in its environment, where `paramd.Client()` looks for them.
"""

import argparse
import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import time
import uuid
from collections.abc import Callable

from ._children import bound_to_parent
from ._client import Client
from ._errors import Error
from ._local import local

# These come from outside, as a preemption does. Any other death is the trainer's own fault.
_KILLS = (-signal.SIGKILL, -signal.SIGTERM, -signal.SIGHUP)
_MOST_KILLS_WITHOUT_PROGRESS = 10
_GRACE_SECONDS = 10


def _say(line: str) -> None:
    print(f"paramd.run: {line}", file=sys.stderr, flush=True)


@dataclasses.dataclass
class _Trainer:
    rank: int
    process: subprocess.Popen[bytes]
    errors: int = 0
    kills_without_progress: int = 0


class _Run:
    def __init__(
        self, arguments: argparse.Namespace, client: Client, environment: dict[str, str]
    ) -> None:
        self._arguments, self._client, self._environment = arguments, client, environment
        self._steps_at_start = self._steps_seen = self._steps()
        self._trainers: list[_Trainer] = []

    def _steps(self) -> int:
        return sum(tensor.step for tensor in self._client.list())

    def _start(self, rank: int, rejoin: bool) -> subprocess.Popen[bytes]:
        own = {"RANK": str(rank)}
        if self._arguments.trainers > 1:
            own |= {"LOCAL_RANK": str(rank), "PARAMD_REJOIN": str(int(rejoin))}
        script = ["-m"] * self._arguments.module + [self._arguments.script, *self._arguments.rest]
        return subprocess.Popen(
            [sys.executable, *script],
            env={**self._environment, **own},
            preexec_fn=bound_to_parent(signal.SIGKILL),
        )

    def _restart(self, trainer: _Trainer) -> bool:
        """Returns False if the trainer would only die again."""
        code = trainer.process.returncode
        # The others need not wait for its heartbeat to lapse.
        self._client._connection.report_dead(f"{socket.gethostname()}:{trainer.process.pid}")
        steps = self._steps()
        if steps != self._steps_seen:
            for other in self._trainers:
                other.kills_without_progress = 0
        self._steps_seen = steps
        under_way = steps != self._steps_at_start
        if code in _KILLS:
            trainer.kills_without_progress += 1
            again = trainer.kills_without_progress <= _MOST_KILLS_WITHOUT_PROGRESS
        else:
            trainer.errors += 1
            again = under_way and trainer.errors <= self._arguments.max_restarts
        fate = f"exited with {code}" if code > 0 else f"was ended by {signal.strsignal(-code)!r}"
        _say(f"rank {trainer.rank} {fate}; " + ("starting it again" if again else "ending the run"))
        if again:
            trainer.process = self._start(trainer.rank, under_way)
        return again

    def train(self) -> int:
        """Returns the exit code."""
        try:
            for rank in range(self._arguments.trainers):
                self._trainers.append(_Trainer(rank, self._start(rank, rejoin=False)))
            while any(trainer.process.poll() != 0 for trainer in self._trainers):
                for trainer in self._trainers:
                    if (code := trainer.process.poll()) and not self._restart(trainer):
                        return code if code > 0 else 128 - code
                time.sleep(0.01)
            return 0
        finally:
            self._stop()

    def _stop(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for trainer in self._trainers:
            trainer.process.terminate()
        for trainer in self._trainers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                trainer.process.wait(max(deadline - time.monotonic(), 0))
            trainer.process.kill()
            trainer.process.wait()


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.strip().isascii() and text.strip().isdecimal() and int(text) >= least):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        return int(text)

    return parse


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m paramd.run",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--trainers", type=_whole(1), default=1, metavar="N", help="[1]")
    parser.add_argument(
        "--shards", type=_whole(1), metavar="N", help="of a cluster of the run's own [1]"
    )
    parser.add_argument(
        "--data-dir", metavar="DIR", help="keeps that cluster's state for the next run"
    )
    parser.add_argument(
        "--endpoint", metavar="HOST:PORT", help="use this cluster instead [PARAMD_ENDPOINT]"
    )
    parser.add_argument("--job", metavar="NAME", help="the namespace [PARAMD_JOB, or default]")
    parser.add_argument(
        "--max-restarts",
        type=_whole(0),
        default=3,
        metavar="N",
        help="of a trainer that fails by itself, rather than being killed [3]",
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module")
    parser.add_argument("script", metavar="SCRIPT")
    parser.add_argument("rest", nargs=argparse.REMAINDER, metavar="...", help="its arguments")
    arguments = parser.parse_args()
    own_cluster = arguments.shards or arguments.data_dir is not None
    if own_cluster and arguments.endpoint is not None:
        parser.error("--endpoint excludes --shards and --data-dir")
    if "" in (arguments.endpoint, arguments.data_dir, arguments.job):
        parser.error("--endpoint, --data-dir and --job must not be empty")
    if not own_cluster:
        arguments.endpoint = arguments.endpoint or os.environ.get("PARAMD_ENDPOINT")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    environment = os.environ | {
        "WORLD_SIZE": str(arguments.trainers),
        "PARAMD_RUN": uuid.uuid4().hex,
    }
    # Otherwise each trainer would start a thread for every core.
    environment.setdefault(
        "OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // arguments.trainers, 1))
    )
    try:
        with contextlib.ExitStack() as stack:
            endpoint = arguments.endpoint
            if not endpoint:
                endpoint = stack.enter_context(
                    local(arguments.shards or 1, data_dir=arguments.data_dir)
                ).endpoint
                environment.pop("PARAMD_CREDENTIALS", None)
            credentials = environment.get("PARAMD_CREDENTIALS", "")
            client = stack.enter_context(
                Client(endpoint, job=arguments.job, credentials=credentials)
            )
            environment |= {"PARAMD_ENDPOINT": endpoint, "PARAMD_JOB": client.job}
            return _Run(arguments, client, environment).train()
    except Error as error:
        _say(str(error))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
