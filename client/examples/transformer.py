"""A small transformer that learns to reverse digits, with accumulation, clipping and mixed precision.

python -m paramd.run --trainers 2 transformer.py
"""

import argparse

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

import paramd
import paramd.torch

DIGITS, LENGTH, WIDTH, BATCH, ACCUMULATED = 10, 8, 32, 16, 2


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.places = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, DIGITS)
        self.head.weight = self.digits.weight

    def forward(self, digits: Tensor) -> Tensor:
        scores: Tensor = self.head(self.layer(self.digits(digits) + self.places))
        return scores.transpose(1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--gradients", choices=["bfloat16", "float16", "int8"], help="[exact]")
    parser.add_argument("--weights", choices=["bfloat16", "float16"], help="[exact]")
    arguments = parser.parse_args()
    steps = arguments.steps

    with paramd.Client(
        gradient_encoding=arguments.gradients, weight_encoding=arguments.weights
    ) as client:
        torch.manual_seed(client.rank or 0)
        model = Reverser()
        groups = [
            {"params": [p for p in model.parameters() if p.dim() > 1]},
            {"params": [p for p in model.parameters() if p.dim() <= 1], "weight_decay": 0},
        ]
        optimizer = paramd.torch.Optimizer(
            client, model, paramd.AdamW(lr=1e-2), params=groups, clip_norm=1.0
        )
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
        optimizer.resume(scheduler)
        scaler = GradScaler("cpu")

        while optimizer.steps < steps:
            optimizer.zero_grad()
            for _ in range(ACCUMULATED):
                digits = torch.randint(DIGITS, (BATCH, LENGTH))
                with torch.autocast("cpu", torch.float16):
                    loss = nn.functional.cross_entropy(model(digits), digits.flip(1)) / ACCUMULATED
                torch.autograd.backward(scaler.scale(loss))
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

        if not client.rank:
            digits = torch.randint(DIGITS, (1000, LENGTH))
            with torch.no_grad():
                print(f"accuracy {(model(digits).argmax(1) == digits.flip(1)).float().mean():.4f}")


if __name__ == "__main__":
    main()
