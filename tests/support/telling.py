"""The telling workload: under Adam, with a gradient for each step, rank and element.

Unlike a count, its digest shows a wrong order, a wrong step number or swapped rows. It is checked
against a daemon that has taken the same steps without any fault.
"""

import concurrent.futures
import threading
import time

import numpy as np

import paramd
from local_cluster import LocalCluster
from pool import eventually

SIZE = 600_000
PATTERN = np.random.default_rng(0).normal(size=2 * SIZE).astype(np.float32)
# By job: the mode, and the number of ranks. Each gives the same bits on every run.
JOBS = {"async": (None, 1), "sync": (paramd.Sync(2, dead_seconds=600, idle_seconds=600), 2)}


def gradients(rank, step):
    random = np.random.default_rng([rank, step])
    start = random.integers(SIZE)
    rows = (random.integers(5000, size=200), random.normal(size=(200, 4)))
    return {"w": PATTERN[start : start + SIZE], "t": rows}


class Training:
    """Trains all JOBS on threads, until the `with` block ends or each has taken its `steps`."""

    def __init__(self, address, steps=None):
        self.address = address
        self.limits = dict(steps or dict.fromkeys(JOBS, float("inf")))
        self.pause = 0 if steps else 0.02
        self.done = {(job, rank): 0 for job, (_, ranks) in JOBS.items() for rank in range(ranks)}
        self.lock = threading.Lock()

    def connect(self, job, **options):
        return paramd.Client(self.address, job=job, timeout=180, log=len, **options)

    def train(self, job, rank):
        adam = {"optimizer": paramd.Adam(lr=0.01), "mode": JOBS[job][0], "init": paramd.Constant(1)}
        with self.connect(job, rank=rank) as client:
            client.create_all(
                [paramd.Parameter("w", shape=[SIZE], **adam), paramd.Table("t", 4, **adam)]
            )
            while True:
                with self.lock:
                    if (step := self.done[job, rank]) >= self.limits[job]:
                        return
                assert client.push(gradients(rank, step)) == []
                with self.lock:
                    self.done[job, rank] += 1
                time.sleep(self.pause)

    def __enter__(self):
        threads = concurrent.futures.ThreadPoolExecutor(len(self.done))
        self.results = [threads.submit(self.train, *trainer) for trainer in self.done]
        return self

    def __exit__(self, failure, *_):
        with self.lock:
            for job, (_, ranks) in JOBS.items():
                # Every rank stops at one step, which none has passed.
                ahead = max(self.done[job, rank] for rank in range(ranks)) + 1
                self.limits[job] = 0 if failure else (ahead if self.pause else self.limits[job])
        for result in [] if failure else self.results:
            result.result()

    def await_steps(self, steps=3):
        """A trainer that has raised fails this too."""
        before = dict(self.done)

        def have_stepped():
            for result in self.results:
                assert not result.done(), result.exception()
            return all(self.done[trainer] >= count + steps for trainer, count in before.items())

        eventually(have_stepped, 120)

    def digests(self):
        return {job: self.connect(job).digest() for job in JOBS}

    def expect_unbroken(self, directory):
        """Afterwards: the state is that of the same steps on one shard that nothing has befallen."""
        with LocalCluster(directory / "unbroken", 1) as cluster:
            with Training(cluster.address, self.limits) as unbroken:
                pass
            assert self.digests() == unbroken.digests()
