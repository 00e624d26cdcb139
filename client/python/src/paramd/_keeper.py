"""Runs the daemons of `paramd.local`, and ends them when the process that asked for them ends.

A process that is killed cannot clean up after itself, so this one does it. It prints one line of JSON
when the daemons have started, and exits when it gets a line, or when one of them or its parent has gone.
"""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from ._children import bound_to_parent


def _free_addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]


def keep(program: str, shards: int, data_dir: str | None, flags: list[str], parent: int) -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda *_: sys.exit(1))
    # Without a directory of the user's, there is nothing to save.
    death = signal.SIGTERM if data_dir else signal.SIGKILL
    with contextlib.ExitStack() as stack:
        directory = Path(
            data_dir or stack.enter_context(tempfile.TemporaryDirectory(prefix="paramd-"))
        )
        directory.mkdir(parents=True, exist_ok=True)
        addresses = _free_addresses(shards)
        logs = [directory / f"shard-{shard}.log" for shard in range(shards)]
        daemons: list[subprocess.Popen[bytes]] = []
        try:
            for shard, address in enumerate(addresses):
                place = [
                    f"--listen={address}",
                    f"--peers={','.join(addresses)}",
                    f"--data-dir={directory}/shard-{shard}",
                ]
                with logs[shard].open("ab") as log:
                    daemons.append(
                        subprocess.Popen(
                            [program, *place, *flags],
                            stdin=subprocess.DEVNULL,
                            stdout=log,
                            stderr=log,
                            preexec_fn=bound_to_parent(death),
                        )
                    )
            print(json.dumps({"addresses": addresses, "directory": str(directory)}), flush=True)
            # The parent's forked children keep the pipe open, so its end alone would not tell.
            while os.getppid() == parent and all(daemon.poll() is None for daemon in daemons):
                if select.select([sys.stdin], [], [], 0.1)[0]:
                    break
        finally:
            failed = [shard for shard, daemon in enumerate(daemons) if daemon.poll() is not None]
            for daemon in daemons:
                daemon.send_signal(death)
            failed += [shard for shard, daemon in enumerate(daemons) if daemon.wait() > 0]
        if failed:
            last_lines = logs[failed[0]].read_text(errors="replace").splitlines()[-1:]
            print(f"shard {failed[0]} has failed:", *last_lines, flush=True)
            sys.exit(1)


if __name__ == "__main__":
    keep(**json.loads(sys.argv[1]))
