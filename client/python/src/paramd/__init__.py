"""The client of paramd, a parameter server.

    client = paramd.Client("127.0.0.1:7400")
    client.create("w", np.zeros(10, np.float32), optimizer=paramd.Adam(lr=1e-3))
    fresh = client.push_pull({"w": gradient})["w"]

`paramd.torch` moves a PyTorch model onto a cluster, and is imported on first use.
"""

import importlib
from typing import TYPE_CHECKING

from ._admin import verify_directory
from ._arrays import shared_arrays
from ._client import Client
from ._config import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    Async,
    Bounded,
    Constant,
    Ftrl,
    Gaussian,
    Initializer,
    Mode,
    OptimizerConfig,
    RMSprop,
    RowWiseAdagrad,
    Sync,
    Uniform,
)
from ._errors import (
    AlreadyExistsError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    ResourceExhaustedError,
    RestoredError,
)
from ._future import Future
from ._local import LocalCluster, local
from ._native import VERSION as __version__
from ._tensors import Alias, Parameter, Snapshot, StaleGradient, Table, TensorInfo, Version

__all__ = [
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Alias",
    "AlreadyExistsError",
    "Async",
    "Bounded",
    "Client",
    "Constant",
    "DataLossError",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "Ftrl",
    "Future",
    "Gaussian",
    "Initializer",
    "InvalidArgumentError",
    "LocalCluster",
    "Mode",
    "NotFoundError",
    "OptimizerConfig",
    "Parameter",
    "PermissionDeniedError",
    "RMSprop",
    "ResourceExhaustedError",
    "RestoredError",
    "RowWiseAdagrad",
    "Snapshot",
    "StaleGradient",
    "Sync",
    "Table",
    "TensorInfo",
    "Uniform",
    "Version",
    "__version__",
    "local",
    "shared_arrays",
    "verify_directory",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        if name == "torch":
            return importlib.import_module(".torch", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
