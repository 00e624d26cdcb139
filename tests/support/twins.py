"""Runs one program twice: on plain PyTorch, under DistributedDataParallel for several ranks, and on paramd.

A program is a function of a side, which builds its model and its optimizer. Ranks are threads.
"""

import concurrent.futures
import datetime
import os
import threading

import torch
from torch import distributed, nn

import paramd
import paramd.torch

IDS, DIM = 30, 4
ROWS = torch.randn(IDS, DIM, generator=torch.Generator().manual_seed(0))


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5)


def random_like(tensor, seed):
    return torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))


def weights(model):
    """A copy of the `state_dict`, as a model with `nn.Embedding` has it."""
    return {
        name: value.clone()
        for name, value in model.state_dict().items()
        if not name.endswith("ids")
    }


class Net(nn.Module):
    def __init__(self, table, seed=0):
        super().__init__()
        self.table = table
        self.hidden, self.norm, self.head = (
            nn.Linear(DIM, 6, bias=False),
            nn.BatchNorm1d(6),
            nn.Linear(6, 1),
        )
        # Not from the global generator, which the other threads use too.
        for index, parameter in enumerate([self.hidden.weight, *self.head.parameters()]):
            with torch.no_grad():
                parameter.copy_(random_like(parameter, 10 * seed + index) / 2)

    def forward(self, ids):
        return self.head(self.norm(self.hidden(self.table(ids))).tanh()).squeeze(1)

    def dense(self):
        return [parameter for name, parameter in self.named_parameters() if "table" not in name]


class Side:
    """One rank."""

    def __init__(self, rank, ranks, barrier):
        self.rank, self.ranks, self.barrier = rank, ranks, barrier
        self.batches = 0

    def net(self, rule="Adagrad", seed=0, **arguments):
        """Returns a model and its optimizer, which has the table in a second group."""
        arguments = {"lr": 0.1, **({} if rule == "SGD" else {"eps": 1e-3}), **arguments}
        clip_norm = arguments.pop("clip_norm", None)
        model = Net(self.table(rule=rule, **arguments), seed)
        groups = [{"params": model.dense()}, {"params": [model.table.weight]}]
        return model, self.optimizer(model, rule, groups, clip_norm=clip_norm, **arguments)

    def loss(self, model):
        """Of the next batch. It has every id, so that lazy and dense optimizers agree."""
        self.batches += 1
        random = torch.Generator().manual_seed(1000 * self.batches + self.rank)
        ids = torch.cat([torch.arange(IDS), torch.randint(IDS, (20,), generator=random)])
        return (self.call(model, ids) - torch.randn(len(ids), generator=random)).square().mean()

    def train(self, model, optimizer, steps=1, scheduler=None):
        for _ in range(steps):
            optimizer.zero_grad()
            self.loss(model).backward()
            optimizer.step()
            if scheduler:
                scheduler.step()


def process_group(store, rank, ranks):
    """One of a thread's own, which `init_process_group` cannot give."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    group, kind = (
        distributed.ProcessGroup(store, rank, ranks),
        distributed.ProcessGroup.BackendType.GLOO,
    )
    group._set_default_backend(kind)
    gloo = distributed.ProcessGroupGloo(store, rank, ranks, datetime.timedelta(seconds=60))
    group._register_backend(torch.device("cpu"), kind, gloo)
    return group


class Plain(Side):
    def __init__(self, rank, ranks, barrier, store):
        super().__init__(rank, ranks, barrier)
        self.wrapped = {}
        if ranks > 1:
            self.group = process_group(store, rank, ranks)

    def table(self, *_, **__):
        return nn.Embedding.from_pretrained(ROWS.clone(), freeze=False)

    def optimizer(self, model, rule, groups=None, clip_norm=None, **arguments):
        if self.ranks > 1 and model not in self.wrapped:
            self.wrapped[model] = nn.parallel.DistributedDataParallel(
                model, process_group=self.group
            )
        optimizer = getattr(torch.optim, rule)(groups or model.parameters(), **arguments)
        if clip_norm:
            optimizer.register_step_pre_hook(
                lambda *_: nn.utils.clip_grad_norm_(model.parameters(), clip_norm) is None or None
            )
        return optimizer

    def call(self, model, *inputs):
        return self.wrapped.get(model, model)(*inputs)

    def stored(self, model):
        return weights(model)


class Ours(Side):
    def __init__(self, rank, ranks, barrier, client):
        super().__init__(rank, ranks, barrier)
        self.client = client

    def table(self, rule="Adagrad", **arguments):
        optimizer = getattr(paramd, rule)(**arguments)
        return paramd.torch.Embedding.from_pretrained(self.client, "t", ROWS, optimizer=optimizer)

    def optimizer(self, model, rule, groups=None, clip_norm=None, **arguments):
        config = getattr(paramd, rule)(**arguments)
        return paramd.torch.Optimizer(
            self.client, model, config, params=groups, clip_norm=clip_norm
        )

    def call(self, model, *inputs):
        return model(*inputs)

    def stored(self, model):
        """What the cluster has, once the client has been flushed."""
        self.client.flush()
        names = {name: None for name in weights(model) if name != "table.weight"}
        found = self.client.pull_all(names) | {"table.weight": self.client.pull("t", range(IDS))}
        return {name: torch.from_numpy(array) for name, array in found.items()}


def in_threads(ranks, work):
    """Returns what `work(rank, ranks, barrier)` returns on each rank."""
    barrier = threading.Barrier(ranks, timeout=60)
    with concurrent.futures.ThreadPoolExecutor(ranks) as threads:
        results = [threads.submit(work, rank, ranks, barrier) for rank in range(ranks)]
        for result in concurrent.futures.as_completed(results):
            if result.exception():
                barrier.abort()
                raise result.exception()
        return [result.result() for result in results]


def on_plain(program, ranks=1):
    store = distributed.HashStore()
    return in_threads(ranks, lambda *place: program(Plain(*place, store)))


def on_ours(program, ranks=1, **options):
    def work(rank, ranks, barrier):
        place = {"rank": rank, "trainers": ranks} if ranks > 1 else {}
        with paramd.Client(**{"timeout": 30, **place, **options}) as client:
            return program(Ours(rank, ranks, barrier, client))

    return in_threads(ranks, work)


def expect_same(program, ranks=1):
    same(on_ours(program, ranks), on_plain(program, ranks))
