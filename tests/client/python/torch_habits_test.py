"""What people do to modules, parameters and groups gives PyTorch's numbers, or an error that says what to do."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils

import paramd
import paramd.torch
from paramd.torch import UnsupportedError
from twins import DIM, IDS, ROWS, Net, Ours, expect_same, process_group, same, weights

SGD = {"optimizer": paramd.SGD(lr=1), "init": paramd.Constant(0)}


def test_two_modules_on_one_table_add_their_gradients(client):
    model = nn.ModuleList(
        [
            paramd.torch.Embedding(client, "t", 1, **SGD),
            paramd.torch.EmbeddingBag(client, "t", 1, mode="sum", **SGD),
        ]
    )
    optimizer = paramd.torch.Optimizer(client, model, paramd.SGD())
    (model[0](torch.tensor([1, 2])).sum() + model[1](torch.tensor([[2, 3]])).sum()).backward()
    assert nn.utils.clip_grad_norm_(model.parameters(), 100) == pytest.approx(6**0.5)
    optimizer.step()
    assert client.pull("t", [1, 2, 3]).ravel().tolist() == [-1, -2, -1]


def under_ddp(model):
    group = process_group(torch.distributed.HashStore(), 0, 1)
    nn.parallel.DistributedDataParallel(model, process_group=group)


def step_with(optimizer, model):
    model(torch.arange(2)).sum().backward()
    optimizer.step()


USES_OF_VALUES = {
    **{
        name: lambda model, name=name: getattr(nn.init, name)(model.table.weight)
        for name in (
            "normal_",
            "zeros_",
            "xavier_uniform_",
            "kaiming_normal_",
            "orthogonal_",
            "trunc_normal_",
        )
    },
    "data =": lambda model: setattr(model.table.weight, "data", ROWS),
    "data.copy_": lambda model: model.table.weight.data.copy_(ROWS),
    "weight =": lambda model: setattr(model.table, "weight", nn.Parameter(ROWS)),
    "transpose": lambda model: ROWS @ model.table.weight.T,
    "tied head": lambda model: nn.functional.linear(ROWS, model.table.weight),
    "L2 term": lambda model: sum(p.square().sum() for p in model.parameters()),
    "indexing": lambda model: model.table.weight[1],
    "vocabulary": lambda model: model.table.weight.shape[0],
    "len": lambda model: len(model.table.weight),
    "vector": lambda model: nn.utils.parameters_to_vector(model.parameters()),
    "hook": lambda model: model.table.weight.register_hook(print),
    "autograd.grad": lambda model: torch.autograd.grad(
        model(torch.arange(2)).sum(), list(model.parameters())
    ),
    "functional_call": lambda model: torch.func.functional_call(
        model, {"table.weight": ROWS}, torch.arange(2)
    ),
    "AveragedModel": lambda model: swa_utils.AveragedModel(model).update_parameters(model),
    "torch.optim.SGD": lambda model: step_with(torch.optim.SGD(model.parameters()), model),
    "torch.optim.Adam": lambda model: step_with(torch.optim.Adam(model.parameters()), model),
    "DistributedDataParallel": under_ddp,
}


@pytest.mark.parametrize("use", USES_OF_VALUES.values(), ids=USES_OF_VALUES)
def test_whatever_needs_a_tables_values_says_what_to_do(client, monkeypatch, use):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = Net(paramd.torch.Embedding(client, "t", DIM, **SGD))
    with pytest.raises(
        UnsupportedError, match=r"the table 't' has its values on the cluster.*load_state_dict"
    ):
        use(model)
    assert client.describe("t").version == 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_trace_is_refused_because_it_would_keep_one_batch(client):
    with pytest.raises(UnsupportedError, match="only this batch's rows"):
        torch.jit.trace(paramd.torch.Embedding(client, "t", DIM, **SGD), torch.arange(2))


def test_what_needs_no_values_works_on_a_table(client):
    model = Net(paramd.torch.Embedding.from_pretrained(client, "t", ROWS, optimizer=paramd.SGD()))
    plain = Net(nn.Embedding(IDS, DIM))
    assert sum(p.numel() for p in model.parameters()) == sum(p.numel() for p in plain.parameters())
    assert model.table.weight.shape[1] == model.table.weight.size(-1) == DIM
    assert model.to(torch.bfloat16)(torch.arange(2)).dtype == torch.bfloat16
    model.float().requires_grad_(False)
    assert not model(torch.arange(2)).requires_grad and "'t', 4" in repr(model)


def test_an_empty_batch_can_be_clipped_by_any_norm(client):
    table = paramd.torch.Embedding(client, "t", DIM, **SGD)
    optimizer = paramd.torch.Optimizer(client, table, paramd.SGD())
    table(torch.arange(0)).sum().backward()
    assert nn.utils.clip_grad_norm_(table.parameters(), 1, norm_type=float("inf")) == 0
    optimizer.step()
    assert client.describe("t").rows == 0


def test_every_way_of_editing_a_dense_weight_counts(job):
    def program(side):
        model = Net(side.table(lr=0.1, eps=1e-3))
        alias, view = model.head.weight.data, model.head.bias.detach().numpy()
        optimizer = side.optimizer(model, "Adagrad", lr=0.1, eps=1e-3)
        for edit in [
            lambda: model.hidden.weight.data.clamp_(-0.1, 0.1),
            lambda: setattr(model.hidden.weight, "data", model.hidden.weight.data * 2),
            lambda: alias.mul_(0.5),
            lambda: view.fill(3),
            lambda: nn.init.ones_(model.norm.weight),
            model.norm.reset_running_stats,
        ]:
            side.train(model, optimizer)
            edit()
        return alias, side.stored(model)

    expect_same(program)


def test_a_replaced_parameter_or_a_growing_buffer_is_refused(client):
    model = nn.Linear(1, 1)
    model.register_buffer("seen", torch.zeros(0))
    optimizer = paramd.torch.Optimizer(client, model, paramd.SGD())
    model.seen = torch.zeros(2)
    with pytest.raises(UnsupportedError, match="persistent=False"):
        optimizer.step()
    model.seen, bias, model.bias = torch.zeros(0), model.bias, nn.Parameter(torch.ones(1))
    with pytest.raises(UnsupportedError, match="has been replaced"):
        client.save_snapshot("refused")
    model.bias = bias


def test_complex_parameters_and_buffers_work(job):
    def program(side):
        model = nn.Module()
        model.weight = nn.Parameter(torch.tensor([1 + 2j, 3 - 1j]))
        model.register_buffer("phase", torch.tensor([1j]))
        optimizer = side.optimizer(model, "Adam", lr=0.1, fused=False, foreach=True)
        for _ in range(3):
            optimizer.zero_grad()
            (model.weight * model.phase).real.square().sum().backward()
            optimizer.step()
            model.phase *= 0.6 + 0.8j
        return weights(model), optimizer.state_dict()["state"]

    expect_same(program)


@pytest.mark.parametrize(
    ("rule", "setting"),
    [
        ("SGD", {"maximize": True}),
        ("SGD", {"weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"lr": 0.01}),
        ("Adagrad", {"weight_decay": 0.1, "eps": 0.1}),
    ],
)
@pytest.mark.parametrize("grouping", ["together", "table first"])
def test_a_groups_settings_reach_its_table_and_all_its_rows(job, rule, setting, grouping):
    def program(side):
        model = Net(side.table(rule, lr=0.1))
        groups = [
            {"params": [model.table.weight], **setting},
            {"params": model.dense(), "eps": 0.1},
        ]
        together = [{"params": list(model.parameters()), **setting}]
        optimizer = side.optimizer(
            model, rule, together if grouping == "together" else groups, lr=0.1
        )
        for first in range(4):
            optimizer.zero_grad()
            model(torch.arange(first, first + 5)).square().mean().backward()
            optimizer.step()
        return weights(model), optimizer.param_groups[0]["lr"]

    expect_same(program)


def test_a_groups_decay_of_rows_that_are_not_stored_is_refused(client):
    table = paramd.torch.Embedding(client, "t", DIM, optimizer=paramd.SGD())
    groups = [{"params": table.parameters(), "weight_decay": 0.1}]
    with pytest.raises(UnsupportedError, match="table's own optimizer"):
        step_with(paramd.torch.Optimizer(client, table, paramd.SGD(), params=groups), table)


@pytest.mark.parametrize("rule", ["SGD", "Adam", "RMSprop"])
def test_one_cycle_cycles_the_rate_and_the_momentum(job, rule):
    def program(side):
        model, optimizer = side.net(rule)
        side.train(model, optimizer, 9, lr_scheduler.OneCycleLR(optimizer, [0.01, 0.03], 10))
        return weights(model)

    expect_same(program)


def test_one_max_lr_does_not_replace_a_tables_own_rate(client):
    model = Net(paramd.torch.Embedding(client, "t", DIM, optimizer=paramd.Adagrad(lr=0.5)))
    optimizer = paramd.torch.Optimizer(client, model, paramd.Adam(fused=True))
    lr_scheduler.OneCycleLR(optimizer, 0.01, 10)
    with pytest.raises(UnsupportedError, match="Give max_lr as a list"):
        step_with(optimizer, model)
    lr_scheduler.OneCycleLR(optimizer, [0.01, 0.5], 10)
    step_with(optimizer, model)


def test_any_setting_can_change_between_steps(job):
    def program(side):
        model, optimizer = side.net("AdamW")
        for change in [
            {"weight_decay": 0.3},
            {"betas": (0.5, 0.9)},
            {"maximize": True},
            {"lr": torch.tensor(0.01)},
        ]:
            side.train(model, optimizer)
            for group in optimizer.param_groups:
                group.update(change)
        side.train(model, optimizer)
        return weights(model)

    expect_same(program)


def test_optimizers_can_split_a_model_gain_groups_and_follow_each_other(job):
    def program(side):
        model = Net(side.table("SGD", lr=0.1))
        first = side.optimizer(model, "SGD", [model.table.weight], lr=0.1)
        second = side.optimizer(model, "Adam", model.head.parameters(), lr=0.1)
        for step in range(6):
            if step == 2:
                second.add_param_group({"params": model.hidden.parameters(), "lr": 0.01})
            if step == 4:
                second = side.optimizer(model, "Adam", model.dense(), lr=0.05, eps=1e-3)
            model.zero_grad()
            side.loss(model).backward()
            first.step()
            second.step()
        return side.stored(model)

    expect_same(program)


def test_an_optimizer_that_a_newer_one_has_replaced_does_not_step(client):
    model = nn.Linear(1, 1)
    earlier = paramd.torch.Optimizer(client, model, paramd.SGD())
    paramd.torch.Optimizer(client, model, paramd.Adam())
    with pytest.raises(UnsupportedError, match="a newer one has its parameters"):
        earlier.step()


def test_clip_norm_covers_all_tensors_of_one_trainer(job):
    def program(side):
        model, optimizer = side.net("SGD", clip_norm=0.05)
        side.train(model, optimizer, 3)
        return weights(model)

    expect_same(program)


def test_a_compiled_model_resumes_the_plain_ones_run(job):
    def run(compiles, steps):
        with paramd.Client() as client:
            side = Ours(0, 1, None, client)
            model = Net(side.table(lr=0.1))
            wrapper = torch.compile(model, backend="aot_eager") if compiles else model
            optimizer = paramd.torch.Optimizer(client, wrapper, paramd.Adam(lr=0.1))
            start = copy.deepcopy(model.state_dict())
            side.train(wrapper, optimizer, steps)
            assert not any("_orig_mod" in tensor.name for tensor in client.list())
            return start, copy.deepcopy(model.state_dict()), optimizer.steps

    _, trained, _ = run(False, 2)
    start, _, steps = run(True, 1)
    same(start, trained)
    assert steps == 3
