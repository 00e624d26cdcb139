"""paramd.torch against torch.optim, on three shards."""

import copy
import subprocess
import sys
import uuid

import pytest
import torch
from torch import nn

import paramd
import paramd.torch
import recommender
import transformer
from local_cluster import free_ports
from twins import IDS, same


class Network(nn.Module):
    """With tied weights, a frozen layer, one that only some batches use, and batch norm."""

    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(600, 500, bias=False)
        self.norm = nn.BatchNorm1d(500)
        self.narrow = nn.Linear(500, 8)
        self.first, self.tied, self.frozen, self.rare = (nn.Linear(8, 8) for _ in range(4))
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x, step):
        x = self.frozen(self.tied(self.first(self.narrow(self.norm(self.wide(x)).tanh())).tanh()))
        return self.rare(x) if step % 3 == 0 else x

    def groups(self):
        return [
            {"params": [p for p in self.parameters() if p.dim() > 1]},
            {
                "params": [p for p in self.parameters() if p.dim() == 1],
                "lr": 0.02,
                "weight_decay": 0,
            },
        ]


@pytest.mark.parametrize("mode", [None, paramd.Sync()])
@pytest.mark.parametrize(
    ("name", "arguments"), [("SGD", {"momentum": 0.9}), ("AdamW", {"eps": 1e-4})]
)
def test_a_model_matches_torch_optim_with_groups_and_a_scheduler(client, name, arguments, mode):
    torch.manual_seed(0)
    theirs = Network()
    ours = copy.deepcopy(theirs)
    arguments = arguments | {"lr": 0.01, "weight_decay": 0.1}
    for model, optimizer in [
        (theirs, getattr(torch.optim, name)(theirs.groups(), **arguments)),
        (
            ours,
            paramd.torch.Optimizer(
                client, ours, getattr(paramd, name)(**arguments), params=ours.groups(), mode=mode
            ),
        ),
    ]:
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], 20)
        torch.manual_seed(1)
        for step in range(19):
            optimizer.zero_grad()
            (model(torch.randn(16, 600), step) - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
            if step == 10:
                model.frozen.requires_grad_(True)
                nn.init.zeros_(model.narrow.bias)
    same(ours.state_dict(), theirs.state_dict())
    client.save_snapshot("trained")
    client.assign("norm.running_mean", torch.zeros(500))
    client.restore("trained")
    stored = client.pull_all(theirs.state_dict().keys())
    same(
        {name: torch.from_numpy(array) for name, array in stored.items()}, dict(theirs.state_dict())
    )


def pair(client, bag=None, sparse=True, **options):
    """Two models with equal weights, ours first, and their optimizers."""
    torch.manual_seed(0)
    config = paramd.Adagrad(lr=0.1, eps=1e-3)
    if bag:
        table = paramd.torch.EmbeddingBag(client, "t", 5, optimizer=config, mode=bag, **options)
        plain = nn.EmbeddingBag(IDS, 5, mode=bag, sparse=sparse, **options)
    else:
        table = paramd.torch.Embedding(client, "t", 5, optimizer=config, **options)
        plain = nn.Embedding(IDS, 5, sparse=sparse, **options)
    client.assign("t", plain.weight, ids=range(IDS))
    head = nn.Linear(5, 1)
    ours, theirs = nn.Sequential(table, copy.deepcopy(head)), nn.Sequential(plain, head)
    return [
        (ours, paramd.torch.Optimizer(client, ours, paramd.Adagrad(lr=0.05, eps=1e-3))),
        (
            theirs,
            torch.optim.Adagrad(
                [{"params": head.parameters(), "lr": 0.05}, {"params": plain.parameters()}],
                lr=0.1,
                eps=1e-3,
            ),
        ),
    ]


def expect_equal(client, models):
    (ours, _), (theirs, _) = models
    same(torch.from_numpy(client.pull("t", range(IDS))), theirs[0].weight.detach())
    same(ours[1].state_dict(), theirs[1].state_dict())


@pytest.mark.parametrize("bag", [None, "sum", "mean", "max"])
@pytest.mark.parametrize("padding_idx", [None, 3])
def test_embeddings_match_torch(client, bag, padding_idx):
    models = pair(client, bag, sparse=bag != "max", padding_idx=padding_idx)
    for model, optimizer in models:
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
        torch.manual_seed(1)
        for _ in range(20):
            optimizer.zero_grad()
            (model(torch.randint(IDS, (6, 4))) - 1).square().mean().backward()
            optimizer.step()
            scheduler.step()
    expect_equal(client, models)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("set_to_none", [False, True])
def test_scaling_clipping_accumulation_and_zero_grad_cover_tables(client, clips, set_to_none):
    models = pair(client, sparse=False)
    for model, optimizer in models:
        scaler = torch.amp.GradScaler("cpu")
        torch.manual_seed(1)
        for step in range(12):
            model(torch.tensor([0])).sum().backward()
            (model if step % 2 else optimizer).zero_grad(set_to_none=set_to_none)
            before = client.describe("t").version
            for part in range(3):
                loss = (model(torch.randint(IDS, (8,))) + model(torch.tensor([1]))).square().mean()
                scaler.scale(loss * (float("inf") if (step, part) == (5, 1) else 1)).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            assert client.describe("t").version == before
            scaler.step(optimizer)
            scaler.update()
    assert client.describe("t").step == 11
    expect_equal(client, models)


def test_zeroed_gradients_do_not_step_the_last_batchs_rows(client):
    table = paramd.torch.Embedding(
        client, "t", 1, optimizer=paramd.SGD(lr=1, momentum=0.5), init=paramd.Constant(0)
    )
    optimizer = paramd.torch.Optimizer(client, table, paramd.SGD())
    for row in (1, 2, 2):
        optimizer.zero_grad(set_to_none=False)
        table.prefetch(torch.tensor([row]))
        table(torch.tensor([row])).sum().backward()
        optimizer.step()
    assert client.pull("t", [1, 2]).flatten().tolist() == [-1, -2.5]


def test_weights_that_cannot_be_viewed_are_staged(client):
    model = nn.Conv2d(3, 4, 2).to(torch.bfloat16, memory_format=torch.channels_last)
    before = model.weight.detach().float()
    optimizer = paramd.torch.Optimizer(client, model, paramd.SGD(lr=1))
    model.weight.grad = torch.arange(48.0).reshape(4, 3, 2, 2).bfloat16()
    optimizer.step()
    same(torch.from_numpy(client.pull("weight")), before - model.weight.grad.float())
    assert torch.equal(model.weight, (before - model.weight.grad.float()).bfloat16())


def test_after_a_restore_it_goes_on_from_the_snapshot(client):
    model = nn.Linear(1, 1)
    optimizer = paramd.torch.Optimizer(client, model, paramd.SGD(lr=1))
    model(torch.ones(1)).backward()
    optimizer.step(record="first")
    client.save_snapshot("one")
    saved = copy.deepcopy(model.state_dict())
    optimizer.step(record="second")
    with paramd.Client() as operator:
        operator.restore("one")
    optimizer.step(record="third")
    same(model.state_dict(), saved)
    assert (optimizer.steps, optimizer.record) == (1, "first")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loaders_leave_the_trainer_alone(client):
    model = nn.Linear(1, 1)
    optimizer = paramd.torch.Optimizer(client, model, paramd.SGD(), mode=paramd.Sync())
    loader = torch.utils.data.DataLoader(
        torch.ones(8, 1), num_workers=2, multiprocessing_context="fork"
    )
    for _ in range(2):
        for batch in loader:
            model(batch).backward()
            optimizer.step()
    assert client.describe("weight").step == 16


RESUMABLE = """
import os, sys, torch, paramd
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
optimizer = paramd.torch.Optimizer(paramd.Client(job=sys.argv[1]), model, paramd.Adam(lr=0.1))
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
optimizer.resume(scheduler)
for batch in range(optimizer.record or 0, 20):
    if batch == int(sys.argv[2]):
        os.kill(os.getpid(), 9)
    optimizer.zero_grad()
    model(torch.randn(8, 4, generator=torch.Generator().manual_seed(batch))).sin().sum().backward()
    optimizer.step(record=batch + 1)
    scheduler.step()
"""


def test_a_killed_trainer_resumes_its_weights_schedule_and_place_in_the_data(job):
    for name, killed_at, code in [("steady", -1, 0), ("killed", 7, -9), ("killed", -1, 0)]:
        result = subprocess.run(
            [sys.executable, "-c", RESUMABLE, name, str(killed_at)], check=False
        )
        assert result.returncode == code
    assert paramd.Client(job="killed").digest() == paramd.Client(job="steady").digest()


def torchrun(root, example, *arguments):
    command = [
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_ports(1)[0]}",
    ]
    output = subprocess.check_output(
        [*command, root / "client/examples" / example, *arguments], text=True
    )
    return float(output.split()[-1])


def test_the_transformer_learns_under_torchrun_in_sync_by_default(root, client):
    assert torchrun(root, "transformer.py", "--steps=150") >= 0.97
    info = client.describe("places")
    assert info.mode["kind"] == "SYNC" and 130 < info.step <= 150


def test_the_recommender_learns_with_its_tables_in_the_mode_of_its_layers(root, client):
    assert torchrun(root, "recommender.py", "--steps=300", "--save=trained") >= 0.93
    assert (client.describe("top.0.weight").step, client.describe("users").step) == (300, 300)
    assert [snapshot.name for snapshot in client.list_snapshots()] == ["trained"]


@pytest.mark.parametrize("example", [recommender, transformer])
def test_with_each_compression_the_examples_are_as_accurate(job, monkeypatch, capsys, example):
    def accuracy(*flags):
        monkeypatch.setenv("PARAMD_JOB", uuid.uuid4().hex)
        monkeypatch.setattr(sys, "argv", ["example", *flags])
        example.main()
        return float(capsys.readouterr().out.split()[-1])

    exact = accuracy()
    halves = [[f"--gradients={name}", f"--weights={name}"] for name in ("bfloat16", "float16")]
    found = [accuracy(*flags) for flags in (*halves, ["--gradients=int8"])]
    print(exact, *found)
    assert exact > 0.93 and found == pytest.approx([exact] * 3, abs=0.005)
