"""Several ranks behave as under DistributedDataParallel, which is the oracle."""

import copy
import time

import pytest
import torch
from torch import nn

import paramd
import paramd.torch
from twins import IDS, ROWS, Net, expect_same, on_ours, on_plain, same, weights


def parameters(model):
    """Under DistributedDataParallel, a rank's buffers are its own until its next forward pass."""
    return {name: value for name, value in weights(model).items() if "running" not in name}


@pytest.mark.parametrize("ranks", [2, 4])
def test_rows_and_layers_step_on_the_mean_from_the_first_values_of_rank_0(job, ranks):
    def program(side):
        time.sleep(0.3 * (side.rank == 0))
        model, optimizer = side.net("SGD", seed=side.rank)
        side.train(model, optimizer, 3)
        return parameters(model), model.eval()(torch.arange(IDS)) if side.rank == 0 else 0

    expect_same(program, ranks)


def test_every_rank_has_the_buffers_of_rank_0_after_a_step(job):
    def program(side):
        model, optimizer = side.net()
        side.train(model, optimizer, 3)
        return weights(model)

    same(on_ours(program, 3), on_plain(program, 3)[:1] * 3)


def test_a_checkpoint_that_only_rank_0_loads_counts(job):
    (saved,) = on_plain(lambda side: weights(side.net(seed=7)[0]) | {"table.weight": 2 * ROWS})

    def program(side):
        model = Net(side.table("SGD", lr=0.1))
        if side.rank == 0:
            time.sleep(0.3)
            model.load_state_dict(saved)
        optimizer = side.optimizer(model, "SGD", lr=0.1)
        side.train(model, optimizer, 2)
        return parameters(model)

    expect_same(program, 3)


@pytest.mark.parametrize("flushes", [False, True])
def test_an_edit_that_every_rank_makes_counts_once(job, flushes):
    def program(side):
        # So large that a rank reads the new weights with a call of their own.
        model = nn.Linear(700, 700, bias=False)
        nn.init.ones_(model.weight)
        optimizer = side.optimizer(model, "SGD", lr=0.01)
        for step in range(20):
            optimizer.zero_grad()
            side.call(model, torch.ones(700) * side.rank / 700).square().sum().backward()
            optimizer.step()
            model.weight.data.mul_(0.99)
            if flushes and step % 10 == side.rank and hasattr(side, "client"):
                side.client.flush()
        return model.weight

    expect_same(program, 3)
    same(torch.from_numpy(paramd.Client().pull("weight")), on_plain(program, 3)[0].detach())


def test_all_ranks_roll_back_to_a_checkpoint(job):
    def program(side):
        model, optimizer = side.net("Adam")
        side.train(model, optimizer, 2)
        saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        side.train(model, optimizer, 2)
        time.sleep(0.2 * side.rank)
        before = parameters(model)
        model.load_state_dict(saved[0])
        optimizer.load_state_dict(saved[1])
        side.train(model, optimizer, 2)
        return before, parameters(model)

    expect_same(program, 3)


def test_a_snapshot_after_a_load_waits_for_a_rank_that_is_still_evaluating(job):
    def program(side):
        model, optimizer = side.net()
        best = copy.deepcopy(model.state_dict())
        side.train(model, optimizer, 2)
        time.sleep(side.rank)
        last = parameters(model)
        model.load_state_dict(best)
        if side.rank == 0 and hasattr(side, "client"):
            side.client.save_snapshot("best")
        return last, parameters(model)

    expect_same(program, 2)
    same(torch.from_numpy(paramd.Client().pull("t", range(IDS))), ROWS)


@pytest.mark.parametrize("swaps_back", [True, False])
def test_a_paused_rank_that_swaps_weights_erases_nobodys_steps(job, swaps_back):
    def program(side):
        model, optimizer = side.net("SGD")
        side.train(model, optimizer)
        if side.rank == 0:
            side.barrier.wait()
            side.train(model, optimizer, 10)
            trained = parameters(model)
            side.client.pause()
            side.barrier.wait()
            side.barrier.wait()
            return trained
        own = copy.deepcopy(model.state_dict())
        side.client.pause()
        model.load_state_dict(
            {name: 0 * value if name != "table.ids" else value for name, value in own.items()}
        )
        side.barrier.wait()
        side.barrier.wait()
        optimizer.zero_grad()
        if swaps_back:
            model.load_state_dict(own)
        else:
            with pytest.raises(paramd.torch.UnsupportedError, match=r"optimizer\.pull"):
                optimizer.step()
            optimizer.pull()
        optimizer.step()
        assert optimizer.steps == 12
        side.barrier.wait()
        optimizer.pull()
        return parameters(model)

    same(*on_ours(program, 2))


def test_the_others_wait_for_a_rank_that_evaluates_without_a_pause(job):
    def program(side):
        model, optimizer = side.net()
        side.train(model, optimizer)
        return side.client.describe("t").mode

    assert all(mode["idle_seconds"] >= 1e6 for mode in on_ours(program, 2))


def test_clip_norm_clips_the_mean_over_all_tensors_and_shards(job):
    def program(side):
        model, optimizer = side.net("SGD", clip_norm=0.05, momentum=0.5)
        side.train(model, optimizer, 4)
        return parameters(model)

    expect_same(program, 3)


@pytest.mark.parametrize("clipped", ["dense", "table"])
def test_clipping_a_ranks_own_gradient_is_refused(job, clipped):
    def program(side):
        model, optimizer = side.net()
        side.loss(model).backward()
        nn.utils.clip_grad_norm_(model.dense() if clipped == "dense" else model.table.weight, 100)
        with pytest.raises(paramd.torch.UnsupportedError, match="clip_norm= instead"):
            optimizer.step()

    on_ours(program, 2)


@pytest.mark.parametrize("unscales", [False, True])
def test_an_overflow_on_one_rank_has_all_skip_the_step_and_lower_their_scale(job, unscales):
    def program(side):
        model, optimizer = side.net()
        scaler = torch.amp.GradScaler("cpu")
        for step in range(4):
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(side.loss(model) * (1e38 if (step, side.rank) == (1, 1) else 1)).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return parameters(model), scaler.get_scale()

    expect_same(program, 2)
