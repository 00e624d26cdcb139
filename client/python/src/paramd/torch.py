"""Trains a PyTorch model on a cluster.

    client = paramd.Client("127.0.0.1:7400")
    optimizer = paramd.torch.Optimizer(client, model, paramd.Adam(lr=1e-3))

A program gives the numbers that it gives with `torch.optim`, or on several ranks under
DistributedDataParallel, or else it raises `UnsupportedError`, which says what to do instead.
"""

from ._errors import UnsupportedError
from ._torch_embedding import Embedding, EmbeddingBag
from ._torch_model import pull
from ._torch_optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "Optimizer", "UnsupportedError", "pull"]
