"""Random sequences of PyTorch habits give the same numbers on paramd, or a clear error."""

import copy
import os
import random

import pytest
import torch
from torch import nn

import paramd
import paramd.torch
from paramd import _torch_model, _torch_state, _torch_table
from twins import IDS, on_ours, on_plain, weights

RULES = [
    ("SGD", {"momentum": 0.5}),
    ("Adagrad", {}),
    ("Adam", {"lr": 0.03}),
    ("AdamW", {"lr": 0.03}),
    ("Adadelta", {}),
]


class Habits:
    """Every rank makes the same choices, on both sides. Each method is one habit."""

    def __init__(self, side, seed):
        self.side, self.random = side, random.Random(seed)
        self.rule, arguments = self.random.choice(RULES)
        self.model, self.optimizer = side.net(
            self.rule, seed=side.rank, clip_norm=self.random.choice([None, 0.1]), **arguments
        )
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.seen = []
        self.save()

    def train(self):
        self.side.train(
            self.model,
            self.optimizer,
            self.random.randint(1, 3),
            self.random.choice([None, self.scheduler]),
        )

    def accumulate(self):
        self.model.zero_grad(set_to_none=self.random.random() < 0.5)
        for _ in range(2):
            self.side.loss(self.model).backward()
        self.optimizer.step()

    def evaluate(self):
        self.seen.append(
            {name: value for name, value in weights(self.model).items() if "running" not in name}
        )

    def save(self):
        self.saved_model = copy.deepcopy(self.model)
        self.saved_state = copy.deepcopy(self.optimizer.state_dict())

    def load_model(self):
        self.model.load_state_dict(self.saved_model.state_dict())

    def load_optimizer(self):
        self.optimizer.load_state_dict(copy.deepcopy(self.saved_state))

    def swap_for_an_evaluation(self):
        own = copy.deepcopy(self.model.state_dict())
        self.load_model()
        self.seen.append(self.model.table(torch.arange(IDS)).detach())
        self.model.load_state_dict(own)

    def load_other_rows(self):
        rows = self.model.table.state_dict()["weight"]
        self.model.table.load_state_dict({"weight": rows.flip(0) * 0.5})

    def edit(self):
        parameter = self.random.choice(self.model.dense())
        self.random.choice([parameter.data, parameter.detach()]).mul_(0.9)

    def change_a_setting(self):
        self.random.choice(self.optimizer.param_groups).update(
            self.random.choice([{"lr": 0.02}, {"weight_decay": 0.1}, {"weight_decay": 0}])
        )

    def reset_a_state(self):
        for value in self.optimizer.state[
            self.random.choice(list(self.model.parameters()))
        ].values():
            if value.dim() and value.is_floating_point():
                value.mul_(0.5)

    def flush(self):
        if hasattr(self.side, "client") and self.side.rank == 0:
            self.side.client.flush()

    def clip_by_hand(self):
        self.optimizer.zero_grad()
        self.side.loss(self.model).backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.1)
        self.optimizer.step()

    def initialize_the_table(self):
        nn.init.constant_(self.model.table.weight, 0.1)


RISKY = ["clip_by_hand", "initialize_the_table"]
SAFE = [name for name in vars(Habits) if not name.startswith("_") and name not in RISKY]


def compare(seed, ranks):
    """Returns how many habits were compared."""
    chance = random.Random(seed)
    names = chance.choices(
        [*SAFE, *RISKY, "train", "train"], [8] * len(SAFE) + [1, 0.3, 8, 8], k=25
    )

    def program(side, names):
        habits = Habits(side, seed)
        for done, name in enumerate(names):
            try:
                getattr(habits, name)()
            except paramd.torch.UnsupportedError:
                assert name in RISKY
                return done, habits.seen
        return len(names), habits.seen

    names = [
        name for chosen in names for name in (chosen, "evaluate")[: 1 + (chance.random() < 0.5)]
    ] + ["train", "evaluate"]
    ours = on_ours(
        lambda side: program(side, names), ranks, job=f"{os.environ['PARAMD_JOB']}-{seed}"
    )
    done = ours[0][0]
    torch.testing.assert_close(
        ours,
        on_plain(lambda side: program(side, names[:done]), ranks),
        rtol=1e-3,
        atol=1e-4,
        msg=lambda text: f"seed {seed}, {names}: {text}",
    )
    return done


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_random_habits_give_the_same_numbers_or_a_clear_error(job, ranks):
    seeds = int(os.getenv("PARAMD_HABIT_SEEDS", "12"))
    assert sum(compare(100 * seed + ranks, ranks) for seed in range(seeds)) > 20 * seeds


FAULTS = {
    "edits are not noticed": (_torch_model.ModelLink, "edited", lambda _: []),
    "a load leaves the rows": (_torch_table.TableStore, "send", _torch_table.TableStore.drop_local),
    "a load leaves the state": (
        _torch_state.ClusterState,
        "write",
        _torch_state.ClusterState.note_written,
    ),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_a_planted_fault_is_found(job, monkeypatch, fault):
    owner, name, faulty = fault
    sound = getattr(owner, name)
    # The fault comes only once the model has its first values, so that it is the habits that find it.
    monkeypatch.setattr(
        owner,
        name,
        lambda own, *rest: (sound if getattr(own, "first_values", False) else faulty)(own, *rest),
    )
    with pytest.raises(AssertionError, match=r"not close|Mismatched"):
        for seed in range(5):
            compare(seed, 1)
