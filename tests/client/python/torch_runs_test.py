"""A run resumes where it stood and says so, and two runs do not mix by accident."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

import paramd
import paramd.torch
from twins import DIM, IDS, Net, on_ours, on_plain, same, weights


def line():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return model


def count(model, optimizer, steps=1, **options):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(1)).sum().backward()
        optimizer.step(**options)


def run(steps, build=line, config=None, client=None, **options):
    """Returns the optimizer's steps and record at its start, the model at its end, and the log."""
    log = []
    with paramd.Client(log=log.append, **client or {}) as connected:
        model = build()
        optimizer = paramd.torch.Optimizer(connected, model, config or paramd.SGD(lr=1), **options)
        start = optimizer.steps, optimizer.record
        count(model, optimizer, steps, record="here")
    return start, model, log


def test_a_resumed_run_says_so_in_one_line_and_a_fresh_one_says_nothing(job):
    assert run(3)[2] == []
    start, model, (said,) = run(1)
    assert (start, model.weight) == ((3, "here"), -4) and "resuming" in said and "at step 3" in said
    start, model, log = run(1, resume=False)
    assert (start, model.weight, log) == ((0, None), -1, [])


def test_a_second_live_run_is_refused_unless_it_asks_to_share(client):
    model = line()
    optimizer = paramd.torch.Optimizer(client, model, paramd.SGD(lr=1))
    count(model, optimizer)
    with pytest.raises(
        paramd.AlreadyExistsError, match=r"another run is training 'weight'.*PARAMD_JOB"
    ):
        run(1, config=paramd.SGD(lr=5))
    with pytest.raises(paramd.AlreadyExistsError, match="with another optimizer"):
        run(1, config=paramd.SGD(lr=5), share=True)
    assert run(2, share=True)[1].weight == -3
    optimizer.close()
    assert run(1)[1].weight == -4


def test_a_load_does_not_replace_the_table_of_a_live_run(client):
    table = paramd.torch.Embedding(client, "t", 1, optimizer=paramd.SGD(lr=1))
    optimizer = paramd.torch.Optimizer(client, table, paramd.SGD())
    with paramd.Client() as other, pytest.raises(paramd.AlreadyExistsError, match="another run"):
        paramd.torch.Embedding(other, "t", 1, optimizer=None).load_state_dict(
            {"weight": torch.ones(2, 1)}
        )
    assert client.describe("t").rows == optimizer.steps == 0


def test_two_models_of_one_class_need_a_prefix(client):
    first = paramd.torch.Optimizer(client, line(), paramd.SGD())
    with pytest.raises(paramd.AlreadyExistsError, match="prefix"):
        paramd.torch.Optimizer(client, line(), paramd.SGD())
    paramd.torch.Optimizer(client, line(), paramd.SGD(), prefix="second.")
    first.step()


@pytest.mark.parametrize("layers", [1, 3])
def test_a_model_that_only_partly_matches_is_refused_with_the_way_out(job, layers):
    def stack(count):
        return lambda: nn.Sequential(*(nn.Linear(1, 1) for _ in range(count)))

    _, trained, _ = run(2, stack(2))
    with pytest.raises(paramd.AlreadyExistsError, match=r'only partly matches.*resume="weights"'):
        run(1, stack(layers))
    start, model, _ = run(0, stack(layers), resume="weights")
    assert start == (0, None) and model[0].weight == trained[0].weight
    run(1, stack(layers))


def test_another_rate_or_optimizer_or_number_of_trainers_keeps_the_weights(job):
    run(2)
    assert run(1, config=paramd.SGD(lr=10))[1].weight == -12
    # A fresh Adam's first step is its rate.
    assert run(1, config=paramd.Adam(lr=0.5))[1].weight.item() == pytest.approx(-12.5)

    def program(side):
        model = line()
        optimizer = side.optimizer(model, "SGD", lr=1)
        count(model, optimizer)
        return model.weight.item(), optimizer.steps

    assert on_ours(program, 2) == [(pytest.approx(-13.5), 5)] * 2


def test_a_model_is_evaluated_beside_the_run_that_trains_it(job):
    def program(side):
        model, optimizer = side.net()
        side.train(model, optimizer, 2)
        side.client.flush()
        with paramd.Client() as reader:
            twin = Net(paramd.torch.Embedding(reader, "t", DIM, optimizer=None), seed=1)
            paramd.torch.pull(reader, twin)
            same(twin.eval()(torch.arange(IDS)), model.eval()(torch.arange(IDS)))
            with pytest.raises(paramd.NotFoundError, match="check the job and the prefix"):
                paramd.torch.pull(reader, twin, prefix="typo.")

    on_ours(program)


def test_all_ranks_agree_on_the_step_and_the_rate_after_a_restart_with_a_rank_more(job):
    def program(side, last):
        model = line()
        optimizer = side.optimizer(model, "SGD", lr=1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.resume(scheduler)
        start = optimizer.steps, optimizer.record, scheduler.get_last_lr()
        while optimizer.steps < last:
            count(model, optimizer, record=optimizer.steps + 1)
            scheduler.step()
        return start, model.weight.item()

    on_ours(lambda side: program(side, 3), 2)
    assert on_ours(lambda side: program(side, 5), 3) == [((3, 3, [0.125]), -1.9375)] * 3


SCHEDULERS = {
    "by epoch": (
        lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
        lambda scheduler, epoch: scheduler.step(),
    ),
    "plateau": (
        lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1),
        lambda scheduler, epoch: scheduler.step(1.0),
    ),
    "by fraction": (
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
        lambda scheduler, epoch: scheduler.step(epoch + 0.5),
    ),
    "by hand": (
        lambda optimizer: optimizer,
        lambda optimizer, epoch: optimizer.param_groups[0].update(lr=1 / (2 + epoch)),
    ),
}


@pytest.mark.parametrize("stops", [(4, 9, 12, 20), (1, 6, 20)])
@pytest.mark.parametrize(("build", "advance"), SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_scheduler_that_steps_by_epoch_resumes(job, build, advance, stops):
    def program(side, last):
        model = line()
        optimizer = side.optimizer(model, "SGD", lr=1)
        scheduler = build(optimizer)
        resumes = isinstance(optimizer, paramd.torch.Optimizer)
        if resumes and scheduler is not optimizer:
            optimizer.resume(scheduler)
        for step in range(optimizer.steps if resumes else 0, last):
            count(model, optimizer)
            if step % 4 == 3:
                advance(scheduler, step // 4)
        return model.weight

    for last in stops:
        same(
            on_ours(lambda side, last=last: program(side, last)),
            on_plain(lambda side, last=last: program(side, last)),
        )


def test_a_warm_start_from_another_jobs_snapshot_begins_at_0(client, tmp_path):
    run(3)
    client.save_snapshot("yesterday")
    client.copy_snapshot("yesterday", tmp_path / "copy")
    today = {"job": client.job + "b"}
    paramd.Client(**today).restore_from(tmp_path / "copy")
    start, model, _ = run(1, client=today)
    assert (start, model.weight) == ((0, None), -4)
    assert run(0, client=today)[0] == (1, "here")


def test_a_run_of_the_first_release_resumes(client):
    client.create("_orig_mod.weight", [[0.0]], dtype="float32", optimizer=paramd.SGD(lr=1))
    client.push({"_orig_mod.weight": [[1]]}, record=json.dumps([1, "old"]).encode())
    start, model, _ = run(1, lambda: torch.compile(line(), backend="eager"))
    assert (start, model.weight) == ((1, "old"), -2)


@pytest.mark.parametrize("ranks", [1, 2])
def test_an_imported_model_with_batch_norm_and_tied_weights_trains(client, tmp_path, ranks):
    def build(side, seed):
        model = Net(side.table("Adam", lr=0.1, eps=1e-3), seed)
        model.tied = model.head
        return model

    def program(side):
        model = build(side, seed=3 if not hasattr(side, "client") else 0)
        side.train(model, side.optimizer(model, "Adam", lr=0.1, eps=1e-3), 2)
        return dict(model.head.named_parameters())

    (saved,) = on_plain(lambda side: weights(build(side, seed=3)))
    del saved["table.weight"]
    safetensors.torch.save_file(saved, tmp_path / "model")
    client.import_weights(tmp_path / "model")
    same(on_ours(program, ranks), on_plain(program, ranks))
    assert client.describe("tied.weight").definition["shares"] == "head.weight"


EDITS_AND_EXITS = """
import torch, paramd
model = torch.nn.Linear(1, 1)
optimizer = paramd.torch.Optimizer(paramd.Client(), model, paramd.SGD())
model.bias.data.fill_(7)
"""


def test_an_edit_reaches_the_cluster_at_exit(client):
    subprocess.run([sys.executable, "-c", EDITS_AND_EXITS], check=True)
    assert client.pull("bias") == 7
