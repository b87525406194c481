"""Trades tensors with NumPy, PyTorch and JAX over DLPack, through tests/dlpack/bridge.rs.

Usage: exchange.py LIBRARY
"""

import ctypes
import gc
import sys
import weakref
from ctypes import c_bool, c_char_p, c_float, c_uint64, c_void_p, py_object
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"
OLD_FRESH, OLD_USED = b"dltensor", b"used_dltensor"

# PyDLL keeps the GIL during a call, and a producer's deleter may need it.
rust = ctypes.PyDLL(sys.argv[1])
python = ctypes.pythonapi


def declare(function: Any, result: Any, *arguments: Any) -> None:
    function.restype, function.argtypes = result, arguments


for name in [
    "import",
    "import_unversioned",
    "lend",
    "lend_unversioned",
    "give",
    "copy",
    "f32_address",
]:
    declare(getattr(rust, f"tensor_{name}"), c_void_p, c_void_p)
declare(rust.tensor_has_dtype, c_bool, c_void_p, c_char_p)
declare(rust.tensor_f32_fill, c_bool, c_void_p, c_float)
declare(rust.tensor_drop, None, c_void_p)
declare(rust.allocated_bytes, c_uint64)
declare(python.PyCapsule_New, py_object, c_void_p, c_char_p, c_void_p)
declare(python.PyCapsule_GetPointer, c_void_p, py_object, c_char_p)
declare(python.PyCapsule_IsValid, c_bool, py_object, c_char_p)
declare(python.PyCapsule_SetName, ctypes.c_int, py_object, c_char_p)


class Ours:
    """A Rust tensor. Exporting it lends it, or gives it away if `give` is set."""

    def __init__(self, handle: int | None) -> None:
        self.handle, self.give = handle, False
        assert handle, "the call failed"

    @classmethod
    def take(cls, theirs: Any) -> "Ours":
        capsule = theirs.__dlpack__(max_version=(1, 3))
        if python.PyCapsule_IsValid(capsule, OLD_FRESH):
            managed = python.PyCapsule_GetPointer(capsule, OLD_FRESH)
            python.PyCapsule_SetName(capsule, OLD_USED)
            return cls(rust.tensor_import_unversioned(managed))
        managed = python.PyCapsule_GetPointer(capsule, FRESH)
        python.PyCapsule_SetName(capsule, USED)
        return cls(rust.tensor_import(managed))

    def copy(self) -> "Ours":
        return Ours(rust.tensor_copy(self.handle))

    def address(self) -> int:
        return int(rust.tensor_f32_address(self.handle))

    def fill(self, value: float) -> None:
        assert rust.tensor_f32_fill(self.handle, value)

    def __dlpack__(self, max_version: object = None, **_: object) -> Any:
        if max_version is None:
            return python.PyCapsule_New(rust.tensor_lend_unversioned(self.handle), OLD_FRESH, None)
        managed = (rust.tensor_give if self.give else rust.tensor_lend)(self.handle)
        if self.give:
            self.handle = None
        assert managed, "the export failed"
        return python.PyCapsule_New(managed, FRESH, None)

    def __dlpack_device__(self) -> tuple[int, int]:
        return (1, 0)

    def __del__(self) -> None:
        if self.handle:
            rust.tensor_drop(self.handle)


def ramp() -> Any:
    return np.arange(12, dtype=np.float32).reshape(3, 4).copy()


def check_imports_share_their_address_and_writes() -> None:
    array, tensor = ramp(), torch.ones(3, 4)
    for theirs, address in [(array, array.ctypes.data), (tensor, tensor.data_ptr())]:
        ours = Ours.take(theirs)
        assert ours.address() == address
        ours.fill(5)
        assert (theirs == 5).all()


def check_exports_share_their_address() -> None:
    ours = Ours.take(ramp()).copy()
    array, tensor = np.from_dlpack(ours), from_dlpack(ours)
    assert array.ctypes.data == tensor.data_ptr() == ours.address()
    assert not array.flags.writeable
    ours.fill(5)
    assert (array == ramp()).all() and (tensor.numpy() == ramp()).all()


def check_a_tensor_that_is_given_away_is_writable() -> None:
    for consume in [np.from_dlpack, from_dlpack]:
        ours = Ours.take(ramp()).copy()
        address, ours.give = ours.address(), True
        theirs: Any = consume(ours)
        theirs += 1
        back = Ours.take(theirs)
        assert back.address() == address
        assert (np.from_dlpack(back) == ramp() + 1).all()


def check_a_read_only_array_is_never_written() -> None:
    array = ramp()
    array.flags.writeable = False
    ours = Ours.take(array)
    assert ours.address() == array.ctypes.data
    ours.fill(5)
    assert (array == ramp()).all() and (np.from_dlpack(ours) == 5).all()


def check_memory_lives_until_both_sides_let_go() -> None:
    array = ramp()
    alive, ours = weakref.ref(array), Ours.take(array)
    del array
    assert alive() is not None
    tensor = from_dlpack(ours.copy())
    del ours
    assert alive() is None
    assert rust.allocated_bytes() == 256 and tensor.sum() == 66


def check_views_arrive_with_their_values() -> None:
    array = ramp()
    shifted = np.frombuffer(b"\0" + array.tobytes(), np.float32, offset=1)
    views = [array.T, array[::-1, ::-2], array[1:], array[:0], array[1, 1, ...], shifted]
    for view in [*views, np.broadcast_to(array[0], (5, 4))]:
        assert np.array_equal(np.from_dlpack(Ours.take(view)), view)
    tensor = torch.arange(24.0).reshape(2, 3, 4)
    for part in [tensor.permute(2, 0, 1), tensor[:, 1], tensor[:0], tensor[1, 1, 1]]:
        assert torch.equal(from_dlpack(Ours.take(part)), part)


def check_every_dtype_means_the_same_on_both_sides() -> None:
    integers = [f"{sign}int{bits}" for sign in ["", "u"] for bits in [8, 16, 32, 64]]
    common = ["float64", "float32", "float16", "bool", *integers]
    for dtype in [*common, "bfloat16", "float8_e4m3fn", "float8_e5m2"]:
        tensor = torch.tensor([0, 1, 2, 96]).to(getattr(torch, dtype))
        ours = Ours.take(tensor)
        back = from_dlpack(ours)
        assert rust.tensor_has_dtype(ours.handle, dtype.encode()), dtype
        assert (back.dtype, back.data_ptr()) == (tensor.dtype, tensor.data_ptr()), dtype
        if dtype in common:
            array = np.from_dlpack(Ours.take(tensor.numpy()))
            assert (array.dtype.name, array.ctypes.data) == (dtype, tensor.data_ptr()), dtype


def check_jax_shares_memory_both_ways_and_is_never_written_to() -> None:
    array = jnp.arange(12.0).reshape(3, 4).block_until_ready()
    ours = Ours.take(array)
    assert ours.address() == array.unsafe_buffer_pointer()
    assert np.array_equal(np.from_dlpack(ours), ramp())
    ours.fill(7.0)
    assert np.array_equal(array, ramp())

    back = jnp.from_dlpack(ours)
    assert back.unsafe_buffer_pointer() == ours.address()
    del ours
    assert back.shape == (3, 4) and back.sum() == 84
    del back
    gc.collect()


def check_jax_dtypes_mean_the_same() -> None:
    for dtype in ["bfloat16", "float16", "int32", "uint8", "bool"]:
        array = jnp.array([0, 1, 2, 96]).astype(dtype)
        ours = Ours.take(array)
        assert rust.tensor_has_dtype(ours.handle, dtype.encode()), dtype
        assert np.array_equal(jnp.from_dlpack(ours.copy()), array), dtype
    gc.collect()


def main() -> None:
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            assert rust.allocated_bytes() == 0, f"{name} left memory behind"
            print("ok", name)


if __name__ == "__main__":
    main()
