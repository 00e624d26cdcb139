"""A recommender with dense layers over embedding tables, on made-up clicks.

    python -m paramd.run --trainers 2 recommender.py

A trainer that is killed and started again goes on from its place in the data.
"""

import argparse

import torch
from torch import Tensor, nn

import paramd
import paramd.torch

USERS, ITEMS, BATCH = 300, 200, 256


def clicks(seed: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns user ids, item ids and clicks. A user clicks on items that suit a hidden taste."""
    tastes = torch.randn(USERS + ITEMS, 3, generator=torch.Generator().manual_seed(0))
    random = torch.Generator().manual_seed(seed)
    users, items = (torch.randint(high, (count,), generator=random) for high in (USERS, ITEMS))
    clicked = (tastes[users] * tastes[USERS + items]).sum(1) > 0
    return users * 0x9E3779B97F4A7, items * 0xC2B2AE3D27D4F, clicked.float()  # Ids can be hashes.


class Recommender(nn.Module):
    def __init__(self, client: paramd.Client) -> None:
        super().__init__()
        self.users, self.items = (
            paramd.torch.Embedding(
                client, name, dim=16, optimizer=paramd.Adagrad(lr=0.2), init=paramd.Gaussian(0, 0.1)
            )
            for name in ("users", "items")
        )
        self.top = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        match = self.users(users) * self.items(items)
        score: Tensor = match.sum(1) + self.top(match).squeeze(1)
        return score


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--save", metavar="NAME", help="a snapshot to save at the end")
    parser.add_argument("--gradients", choices=["bfloat16", "float16", "int8"], help="[exact]")
    parser.add_argument("--weights", choices=["bfloat16", "float16"], help="[exact]")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    with paramd.Client(
        gradient_encoding=arguments.gradients, weight_encoding=arguments.weights
    ) as client:
        rank = client.rank or 0
        model = Recommender(client)
        optimizer = paramd.torch.Optimizer(client, model, paramd.Adam(lr=3e-3))
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
        optimizer.resume(scheduler)

        def batch(index: int) -> tuple[Tensor, Tensor, Tensor]:
            return clicks(seed=2 + index * 1000 + rank, count=BATCH)

        first = optimizer.record["next_batch"] if optimizer.record else 0
        upcoming = batch(first)
        for index in range(first, arguments.steps):
            (users, items, clicked), upcoming = upcoming, batch(index + 1)
            loss = nn.functional.binary_cross_entropy_with_logits(model(users, items), clicked)
            model.users.prefetch(upcoming[0])
            model.items.prefetch(upcoming[1])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step(record={"next_batch": index + 1})
            scheduler.step()

        if rank == 0:
            users, items, clicked = clicks(seed=1, count=20_000)
            with torch.no_grad():
                print(f"accuracy {((model(users, items) > 0) == clicked).float().mean():.4f}")
            if arguments.save:
                client.save_snapshot(arguments.save)


if __name__ == "__main__":
    main()
