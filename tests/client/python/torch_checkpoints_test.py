"""Checkpoints of models and optimizers are whole, and interchangeable with PyTorch's."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed_checkpoint

import paramd
import paramd.torch
from twins import DIM, IDS, ROWS, Net, Ours, expect_same, on_ours, on_plain, same, weights

RULES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1}),
    ("Adagrad", {"lr_decay": 0.1}),
    ("Adadelta", {}),
    ("Adam", {"amsgrad": True}),
    ("AdamW", {}),
    ("RMSprop", {"momentum": 0.5, "centered": True, "lr": 0.01}),
]


def through_a_file(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


KEEPERS = {
    "state_dict": lambda model: copy.deepcopy(model.state_dict()),
    "torch.save": lambda model: through_a_file(model.state_dict()),
    "safetensors": lambda model: safetensors.torch.load(safetensors.torch.save(model.state_dict())),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: through_a_file(model, weights_only=False),
}


@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_the_best_model_is_kept_and_reloaded(job, keep):
    def program(side):
        model, optimizer = side.net()
        side.train(model, optimizer, 3)
        best = keep(model)
        side.train(model, optimizer, 3)
        kept_output = best.eval()(torch.arange(IDS)) if isinstance(best, nn.Module) else 0
        model.load_state_dict(best.state_dict() if isinstance(best, nn.Module) else best)
        reloaded = weights(model)
        side.train(model, optimizer, 2)
        return kept_output, reloaded, weights(model)

    expect_same(program)


@pytest.mark.parametrize("before_optimizer", [False, True])
@pytest.mark.parametrize("where", ["this job", "another job"])
def test_a_later_process_loads_the_best_model(job, where, before_optimizer):
    def first(side):
        model, optimizer = side.net()
        side.train(model, optimizer, 3)
        best = copy.deepcopy(model.state_dict())
        side.train(model, optimizer, 3)
        side.client.assign("t", torch.ones(1, DIM), ids=[2**62])
        return best

    (best,) = on_ours(first)
    options = {"job": paramd.Client().job + "b"} if where == "another job" else {}
    with paramd.Client(**options) as client:
        model = Net(paramd.torch.Embedding(client, "t", DIM, optimizer=paramd.SGD()), seed=1)
        if before_optimizer:
            model.load_state_dict(best)
        paramd.torch.Optimizer(client, model, paramd.SGD())
        if not before_optimizer:
            model.load_state_dict(best)
        same(model.state_dict(), best)
        same(Ours(0, 1, None, client).stored(model), weights(model))
        assert not client.contains("t", [2**62]).any()


def test_weights_that_were_loaded_before_the_optimizer_are_not_replaced_in_silence(job):
    def run(best=None, **options):
        with paramd.Client() as client:
            model = nn.Linear(1, 1, bias=False)
            if best:
                model.load_state_dict(best)
            optimizer = paramd.torch.Optimizer(client, model, paramd.SGD(lr=1), **options)
            start = model.weight.item()
            model(torch.ones(1)).backward()
            optimizer.step()
            return start

    first, best = run(), {"weight": torch.tensor([[7.0]])}
    with pytest.raises(
        paramd.torch.UnsupportedError, match="resume=False to start from the loaded"
    ):
        run(best)
    assert run(best, resume=True) == pytest.approx(first - 1)
    assert run(best, resume=False) == 7
    assert run() == 6


def test_the_checkpoint_of_a_plain_embedding_is_loaded_or_refused_as_in_pytorch(client):
    table = paramd.torch.Embedding(client, "t", DIM, optimizer=paramd.SGD(), padding_idx=3)
    assert not table(torch.tensor(3)).any()
    table.load_state_dict({"weight": ROWS})
    same(torch.from_numpy(client.pull("t", range(IDS))), ROWS)
    same(table(torch.tensor(3)), ROWS[3])
    for bad, text in [
        (nn.Embedding(IDS, DIM + 1).state_dict(), "size mismatch for weight"),
        ({"weight": ROWS[:2], "ids": torch.tensor([5, 5])}, "all different"),
        ({}, 'Missing key.*"weight"'),
        ({"weight": ROWS, "bias": ROWS}, 'Unexpected key.*"bias"'),
    ]:
        with pytest.raises(RuntimeError, match=text):
            table.load_state_dict(bad)
    same(table.state_dict(), {"weight": ROWS, "ids": torch.arange(IDS)})


def test_a_copy_reads_unseen_ids_as_the_cluster_does_and_leaves_the_cluster_alone(client):
    table = paramd.torch.Embedding(
        client, "t", DIM, optimizer=paramd.SGD(), init=paramd.Uniform(seed=3)
    )
    ids = torch.tensor([-5, 0, 2**62])
    client.assign("t", ROWS[:1], ids=[-5])
    twin = copy.deepcopy(table)
    assert torch.equal(twin(ids), table(ids))
    twin.load_state_dict({"weight": ROWS})
    assert client.describe("t").rows == 1
    with pytest.raises(paramd.torch.UnsupportedError, match="is a copy"):
        paramd.torch.Optimizer(client, twin, paramd.SGD())


def without_ids(state):
    return {
        index: {key: entry[key] for key in entry if key != "ids"} for index, entry in state.items()
    }


@pytest.mark.parametrize(("rule", "arguments"), RULES)
def test_the_optimizers_state_is_that_of_torch_optim_and_rolls_back(job, rule, arguments):
    def program(side):
        model, optimizer = side.net(rule, **arguments)
        fresh = copy.deepcopy(optimizer.state_dict())
        side.train(model, optimizer, 3)
        saved = through_a_file((model.state_dict(), optimizer.state_dict()))
        side.train(model, optimizer, 3)
        optimizer.load_state_dict(saved[1])
        model.load_state_dict(saved[0])
        shown = copy.deepcopy(optimizer.state_dict())
        side.train(model, optimizer, 2)
        optimizer.load_state_dict(copy.deepcopy(fresh))
        side.train(model, optimizer, 2)
        return (
            without_ids(fresh["state"]),
            without_ids(shown["state"]),
            shown["param_groups"],
            weights(model),
        )

    expect_same(program)


@pytest.mark.parametrize(("rule", "arguments"), RULES)
@pytest.mark.parametrize(("first", "second"), [(on_plain, on_ours), (on_ours, on_plain)])
def test_training_moves_between_torch_optim_and_paramd(job, first, second, rule, arguments):
    def begin(side):
        model, optimizer = side.net(rule, **arguments)
        side.train(model, optimizer, 3)
        return through_a_file((weights(model), optimizer.state_dict()))

    def finish(side, saved):
        model, optimizer = side.net(rule, seed=1, **arguments | {"lr": 5})
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        side.train(model, optimizer, 3)
        return weights(model)

    (saved,), (expected,) = first(begin), on_plain(begin)
    same(second(lambda side: finish(side, saved)), on_plain(lambda side: finish(side, expected)))


def test_the_state_of_an_optimizer_with_one_group_for_everything_loads(job):
    def program(side, saved=None):
        model = Net(side.table(lr=0.1, eps=1e-3))
        optimizer = side.optimizer(model, "Adagrad", lr=0.1, eps=1e-3)
        if saved:
            optimizer.load_state_dict(copy.deepcopy(saved))
        side.train(model, optimizer, 2)
        return weights(model) if saved else optimizer.state_dict()

    (saved,) = on_plain(program)
    expect_same(lambda side: program(side, saved))


def test_the_state_can_be_edited_and_reset_by_hand(job):
    def program(side):
        model, optimizer = side.net("Adam")
        side.train(model, optimizer, 2)
        optimizer.state[model.head.weight]["exp_avg"].zero_()
        optimizer.state[model.table.weight]["exp_avg_sq"].mul_(4)
        del optimizer.state[model.hidden.weight]
        side.train(model, optimizer, 2)
        optimizer.state.clear()
        side.train(model, optimizer, 2)
        return weights(model)

    expect_same(program)


def test_distributed_checkpoint_takes_no_step_and_gives_the_state(job):
    def program(side):
        model, optimizer = side.net("Adam")
        side.train(model, optimizer, 2)
        optimizer.zero_grad()
        saved = copy.deepcopy(distributed_checkpoint.get_optimizer_state_dict(model, optimizer))
        side.train(model, optimizer)
        distributed_checkpoint.set_optimizer_state_dict(model, optimizer, copy.deepcopy(saved))
        side.train(model, optimizer)
        return without_ids(saved["state"]), weights(model)

    expect_same(program)


def test_the_state_of_another_kind_of_optimizer_is_refused(client):
    model = nn.Linear(2, 1)
    optimizer = paramd.torch.Optimizer(client, model, paramd.Adam())
    with pytest.raises(ValueError, match="not one of Adam"):
        optimizer.load_state_dict(torch.optim.SGD(model.parameters()).state_dict())
    with pytest.raises(paramd.torch.UnsupportedError, match="Save its state_dict"):
        copy.deepcopy(optimizer)


@pytest.mark.parametrize("way", ["export", "snapshot", "close"])
def test_reloaded_weights_reach_the_cluster_also_once_the_optimizer_has_gone(job, tmp_path, way):
    def train(side):
        model, optimizer = side.net()
        best = copy.deepcopy(model.state_dict())
        side.train(model, optimizer, 3)
        return model, best

    with paramd.Client() as client:
        model, best = train(Ours(0, 1, None, client))
        model.load_state_dict(best)
        if way == "export":
            client.export_weights(tmp_path / "file")
            same(safetensors.torch.load_file(tmp_path / "file")["head.weight"], best["head.weight"])
        elif way == "snapshot":
            client.save_snapshot("best")
            client.assign("head.weight", torch.zeros(1, 6))
            client.restore("best")
    same(torch.from_numpy(paramd.Client().pull("head.weight")), best["head.weight"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_table_past_the_limit_is_saved_by_a_checkpoint_that_refers_to_a_snapshot(job, ranks):
    def program(side):
        model, optimizer = side.net("Adam")
        side.train(model, optimizer, 2)
        if isinstance(side, Ours):
            model.table.max_state_bytes = 100
            for save in (model.state_dict, optimizer.state_dict, lambda: copy.deepcopy(model)):
                with pytest.raises(paramd.torch.UnsupportedError, match=r"optimizer\.checkpoint"):
                    save()
            if side.rank == 0:
                shared.append(through_a_file(optimizer.checkpoint("two")))
        else:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        side.train(model, optimizer, 2)
        if isinstance(side, Ours):
            optimizer.load_state_dict(shared[0])
            model.table.max_state_bytes = 1 << 30
            assert optimizer.steps == 2
        else:
            model.load_state_dict(saved[0])
            optimizer.load_state_dict(saved[1])
        side.train(model, optimizer, 2)
        return dict(model.head.named_parameters()), model.table(torch.arange(IDS))

    shared = []
    expect_same(program, ranks)
