"""The counting workload: every weight is minus the number of pushes that were applied."""

import concurrent.futures
import itertools
import time

import numpy as np

import paramd
from pool import eventually

SIZE, IDS = 800_000, np.arange(300)
MODES = {"async": None, "sync": paramd.Sync(2, reduction="sum", dead_seconds=60)}


def create(client, mode=None):
    zero = {"init": paramd.Constant(0), "optimizer": paramd.SGD(lr=1), "mode": mode}
    client.create_all([paramd.Parameter("w", shape=[SIZE], **zero), paramd.Table("t", 2, **zero)])


def push(client, ones=np.ones(SIZE, np.float32)):  # noqa: B008
    """Returns the weights that come back."""
    return client.push_pull({"w": ones, "t": (IDS, ones[: 2 * len(IDS)].reshape(-1, 2))})["w"]


def count(client):
    """The count that every weight shows."""
    (value,) = np.unique(np.concatenate([client.pull("w"), client.pull("t", IDS).ravel()]))
    return -int(value)


def counted(cluster, pushes, **options):
    """Returns a client that has created the tensors, and pushed so often."""
    client = paramd.Client(cluster.address, **{"log": len, "timeout": 90, **options})
    create(client)
    for _ in range(pushes):
        push(client)
    return client


class Trainers:
    """Push on threads until the `with` block ends, and then check the count."""

    def __init__(self, address, mode=None, trainers=2, **options):
        self.connect = lambda: paramd.Client(address, timeout=120, log=len, **options)
        self.client = self.connect()
        self.mode = mode
        create(self.client, mode)
        self.times = [[] for _ in range(trainers)]
        self.going = True

    def train(self, times):
        with self.connect() as client:
            create(client, self.mode)
            while self.going:
                weights = push(client)
                times.append(time.monotonic())
                assert weights.max() <= -len(times)
                time.sleep(0.003)

    def __enter__(self):
        threads = concurrent.futures.ThreadPoolExecutor(len(self.times))
        self.results = [threads.submit(self.train, times) for times in self.times]
        self.await_steps()
        return self

    def __exit__(self, failure, *_):
        self.going = False
        if failure is None:
            for result in self.results:
                result.result()
            assert count(self.client) == self.pushes

    @property
    def pushes(self):
        return sum(map(len, self.times))

    def await_steps(self, steps=3):
        before = [len(times) for times in self.times]

        def have_stepped():
            for result in self.results:
                assert not result.done(), result.exception()
            return all(len(t) >= n + steps for t, n in zip(self.times, before, strict=True))

        eventually(have_stepped)

    def longest_pause(self, since):
        return max(b - a for t in self.times for a, b in itertools.pairwise(t) if b >= since)
