"""The functions of steps.cc and of Paddle's C API."""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np

BUILD = Path(os.environ["PARAMD_BUILD"])
steps = ctypes.CDLL(BUILD / "tests/bench/libsteps.so")
steps.bench_open.restype = ctypes.c_void_p
steps.bench_prepare_shared.restype = ctypes.POINTER(ctypes.c_float)
paddle = ctypes.CDLL(BUILD / "optimizer/paddle/libpaddle_optimizer.so")
paddle.paddle_create_optimizer.restype = ctypes.c_void_p


def convert(argument):
    if isinstance(argument, np.ndarray):
        return ctypes.c_void_p(argument.ctypes.data)
    if isinstance(argument, list):
        return (ctypes.c_void_p * len(argument))(*map(convert, argument))
    return argument.encode() if isinstance(argument, str) else ctypes.c_size_t(argument)


class Bench:
    """`bench.NAME(...)` calls bench_NAME. Arrays must outlive the steps that use them."""

    def __init__(self, address=None, transport="auto", encoding=None):
        numbers = ["auto", "tcp", "grpc"].index(transport), [None, "bfloat16"].index(encoding)
        self.handle = ctypes.c_void_p(
            steps.bench_open(address and address.encode(), *map(convert, numbers))
        )
        self.step = functools.partial(steps.bench_step, self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __getattr__(self, name):
        function = getattr(steps, f"bench_{name}")
        return lambda *arguments: function(self.handle, *map(convert, arguments))
