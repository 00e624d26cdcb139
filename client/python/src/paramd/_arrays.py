"""Turns what callers give into arrays that the native module can view, with a copy only if need be."""

import itertools
import math
import operator
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._errors import InvalidArgumentError


def is_tensor(given: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(given, torch.Tensor)


def to_numpy(given: Any) -> NDArray[Any]:
    if not is_tensor(given):
        return np.asarray(given)
    torch = sys.modules["torch"]
    if given.layout != torch.strided:
        given = given.to_dense()
    array: NDArray[Any] = (given.float() if given.dtype == torch.bfloat16 else given).numpy(
        force=True
    )
    return array


def stored_type(given: Any) -> np.dtype[Any]:
    """The element type that holds these values: narrow ones are widened."""
    name = str(given.dtype if is_tensor(given) else np.asarray(given).dtype.name).removeprefix(
        "torch."
    )
    narrow = {"bfloat16": "float32", "float16": "float32"} | dict.fromkeys(
        ("bool", "int8", "int16", "uint8", "uint16"), "int32"
    )
    return element_type(narrow.get(name, name))


def element_type(dtype: Any) -> np.dtype[Any]:
    found = np.dtype(
        str(dtype).removeprefix("torch.") if str(dtype).startswith("torch.") else dtype
    )
    if found.kind not in "fiu" or found.itemsize not in (4, 8):
        raise InvalidArgumentError(f"elements are floats or integers of 32 or 64 bits, not {found}")
    return found


def values(given: object, dtype: str) -> NDArray[Any]:
    array = to_numpy(given)
    if array.dtype == dtype:
        return np.require(array, dtype, ("C", "A"))
    to_float = np.dtype(dtype).kind == "f"
    if array.size and array.dtype.kind not in ("biuf" if to_float else "biu"):
        raise InvalidArgumentError(f"an array of {array.dtype} was given for a tensor of {dtype}")
    if array.size and not to_float:
        limits = np.iinfo(dtype)
        if int(array.min()) < limits.min or int(array.max()) > limits.max:
            raise InvalidArgumentError(f"some of the values do not fit in {dtype}")
    return np.require(array, dtype, ("C", "A"))


def ids(given: Any) -> NDArray[Any]:
    """A negative id is the same as its 64-bit two's complement."""
    array = to_numpy(given)
    if array.dtype.kind in "iu":
        return np.require(array, np.uint64 if array.dtype.kind == "u" else np.int64, ("C", "A"))
    # NumPy makes floats of a list that has both negative and very large integers, or is empty.
    exact = (
        np.array(given, dtype=object) if isinstance(given, list | tuple | range | int) else array
    )
    try:
        numbers = [operator.index(number) for number in exact.flat]
    except TypeError:
        raise InvalidArgumentError(f"ids must be integers, not {array.dtype}") from None
    if not all(-(2**63) <= number < 2**64 for number in numbers):
        raise InvalidArgumentError("an id must fit in 64 bits")
    return np.array([number % 2**64 for number in numbers], np.uint64).reshape(exact.shape)


def writable(given: Any, dtype: str) -> tuple[NDArray[Any], bool]:
    """Returns an array to fill, and whether that is the caller's own memory.

    Otherwise it starts with the caller's values, as a pull can leave out those that it has.
    """
    if is_tensor(given):
        sys.modules["torch"].autograd.graph.increment_version(given)
        if given.is_cpu and given.is_contiguous() and str(given.dtype) == f"torch.{dtype}":
            return given.detach().numpy(), True
    elif not isinstance(given, np.ndarray) or not given.flags.writeable:
        raise InvalidArgumentError(
            "out must be a torch tensor, or a NumPy array that can be written"
        )
    array = to_numpy(given)
    if np.dtype(dtype).kind == "f" and array.dtype.kind != "f":
        raise InvalidArgumentError(f"out is of {array.dtype}, which cannot hold {dtype}")
    return np.array(array, dtype, order="C"), False


def store(array: NDArray[Any], given: Any) -> None:
    if is_tensor(given):
        given.detach().copy_(sys.modules["torch"].from_numpy(array))
    else:
        given[...] = array


def shared_arrays(like: Iterable[Any]) -> list[NDArray[Any]]:
    """Returns zeroed arrays of the shapes and types of these, all in one buffer of shared memory.

    A shard on this host reads and writes them directly, so the client copies nothing. Use the arrays
    of one buffer in one call at a time.
    """
    forms = [(np.shape(array), stored_type(array)) for array in like]
    sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in forms]
    starts = list(itertools.accumulate((-(-size // 64) * 64 for size in sizes), initial=0))
    buffer = _native.shared_bytes(starts.pop())
    return [
        buffer[start : start + size].view(dtype).reshape(shape)
        for (shape, dtype), size, start in zip(forms, sizes, starts, strict=True)
    ]
