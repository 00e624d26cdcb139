"""Trains a PyTorch model on a cluster.

client = paramd.Client("127.0.0.1:7400")
optimizer = paramd.torch.Optimizer(client, model, paramd.Adam(lr=1e-3))
"""

from ._torch_embedding import Embedding, EmbeddingBag
from ._torch_optimizer import Optimizer

__all__ = ["Embedding", "EmbeddingBag", "Optimizer"]
