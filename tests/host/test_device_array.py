"""DeviceArray, and DLPack in both directions."""

import copy
import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import fmha_runtime as fmha
from fmha_runtime import DeviceArray
from fmha_runtime.arrays import dlpack
from tests.host.toy import Producer, called, empty, qkv, received, view

DTYPES = [np.bool_, np.uint8, np.int32, np.float16, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


@given(arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4), st.sampled_from(DTYPES))
def test_a_round_trip_keeps_shape_dtype_and_values(cu, shape, dtype):
    original = np.asarray(np.random.default_rng(0).integers(0, 9, shape[::-1]), dtype).T
    result = DeviceArray.from_numpy(original).numpy()
    assert (result.shape, result.dtype, result.tobytes()) == (original.shape, original.dtype, original.tobytes())


@given(arrays.basic_indices((3, 4, 5), allow_newaxis=True).filter(lambda index: np.ndim(np.empty((3, 4, 5))[index])))
def test_a_strided_view_reads_what_numpy_does(cu, index):
    whole = np.arange(60, dtype=np.int32).reshape(3, 4, 5)
    part, memory = whole[index], DeviceArray.from_numpy(whole)
    offset = part.ctypes.data - whole.ctypes.data if part.size else 0
    assert np.array_equal(view(memory, part.shape, [s // 4 for s in part.strides], offset).numpy(), part)


def test_bfloat16_may_be_given_as_its_bits(cu):
    array = DeviceArray.from_numpy(np.uint16([0x3F80, 0xC000]), "bfloat16")
    assert (array.dtype, array.numpy().dtype.name, array.numpy().tolist()) == ("bfloat16", "bfloat16", [1.0, -2.0])


def test_memory_is_freed_with_the_last_reference(cu):
    capsule = empty(8).__dlpack__()
    gc.collect()
    assert len(cu.owners) == 1
    del capsule
    assert not cu.owners


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DeviceArray.from_numpy(np.ones(2, np.float32), "bfloat16"), "need bfloat16, or its bits as uint16"),
        (lambda: DeviceArray.from_numpy(np.ones(2, ">f4")), "array has dtype >f4"),
        (lambda: DeviceArray.from_numpy([1.0]), "array is a list"),
        (lambda: DeviceArray.empty((2,), "complex64"), "dtype is 'complex64'"),
        (lambda: DeviceArray.empty((-1,), "int32"), "negative"),
        (lambda: DeviceArray.empty(3, "int32"), "shape is 3"),
        (lambda: DeviceArray.empty((1 << 40, 1 << 40), "int32"), "larger than any GPU"),
        (lambda: DeviceArray.empty((1 << 40,), "int32"), "OUT_OF_MEMORY"),
        (lambda: DeviceArray.from_pointer(4096, (2,), "int32"), "0x1000 is not GPU memory"),
        (lambda: DeviceArray.from_pointer(-16, (2,), "int32"), "address is -16"),
        (lambda: DeviceArray.from_pointer("16", (2,), "int32"), "address is a str"),
        (lambda: DeviceArray.from_pointer(0, (2,), "int32", (1, 1)), "one for each axis"),
    ],
)
def test_a_bad_array_is_refused(cu, make, message):
    with pytest.raises(fmha.FmhaError, match=message):
        make()


def test_a_copy_that_would_share_freed_memory_is_refused(cu):
    with pytest.raises(TypeError, match="copied or pickled"):
        copy.copy(empty(2))


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_an_export_describes_the_array(install, max_version):
    cu = install(count=2)
    memory = empty(64, device=1)
    array = view(memory, (2, 3), (16, 2), offset=4, dtype="float8_e4m3fn")
    capsule = array.__dlpack__(stream=-1, max_version=max_version)
    tensor, flags = dlpack.unpack(capsule)
    assert (tensor.data + tensor.byte_offset, tensor.device_type, tensor.device_id) == (array.address, 2, 1)
    assert (tensor.code, tensor.bits, tensor.lanes, flags) == (10, 8, 1, 0)
    assert (tensor.shape[:2], tensor.strides[:2]) == ([2, 3], [16, 2])
    assert not called(cu, "cuCtxSynchronize")
    array.__dlpack__(stream=1)
    assert called(cu, "cuCtxSynchronize")
    with pytest.raises(BufferError):
        array.__dlpack__(copy=True)


def managed(tensor):
    return dlpack.Versioned.from_address(ctypes.addressof(tensor) - dlpack.Versioned.tensor.offset)


def use_byte_offset(tensor):
    tensor.data, tensor.byte_offset = tensor.data - 48, 48


@pytest.mark.parametrize(
    "facts",
    [
        {},
        {"versioned": False},
        {"edit": use_byte_offset},
        {"edit": lambda tensor: setattr(tensor, "strides", None)},
        {"edit": lambda tensor: setattr(managed(tensor), "deleter", None)},
        {"edit": lambda tensor: setattr(managed(tensor), "flags", 1)},
    ],
    ids=["versioned", "legacy", "byte offset", "null strides", "null deleter", "read-only"],
)
def test_any_lawful_capsule_is_taken(cu, facts):
    inputs = qkv()
    producer = Producer(inputs["q"], **facts)
    out = fmha.attention(**{**inputs, "q": producer})
    encoded = received(cu.launches[0])["q"]
    assert (encoded.address, encoded.strides) == (inputs["q"].address, (2, 128, 512, 2560))
    assert isinstance(out, DeviceArray) and producer.streams == [1]


def complain(tensor):
    raise BufferError("cannot export")


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("k", lambda tensor: setattr(managed(tensor), "major", 2), "k gave a capsule of DLPack 2"),
        ("k", lambda tensor: setattr(managed(tensor), "flags", 2), "k was copied"),
        ("k", lambda tensor: setattr(tensor, "lanes", 2), "k has an unknown dtype"),
        ("k", complain, "k has no memory .*cannot export"),
        ("out", lambda tensor: setattr(managed(tensor), "flags", 1), "out is read-only"),
    ],
)
def test_an_unusable_capsule_is_refused_and_released(cu, name, edit, message):
    inputs = {**qkv(), "out": empty(2, 5, 4, 64)}
    alive = weakref.ref(inputs[name])
    with pytest.raises(fmha.FmhaError, match=message):
        fmha.attention(**{**inputs, name: Producer(inputs.pop(name), edit=edit)})
    gc.collect()
    assert not cu.launches and alive() is None


def test_a_used_capsule_and_a_host_array_are_refused(cu):
    class Used(Producer):
        def __dlpack__(self, **options):
            return self.capsule

    used, consumer = Used(empty(2)), Used(None)
    used.capsule = consumer.capsule = np.ones(2).__dlpack__()
    np.from_dlpack(consumer)
    with pytest.raises(TypeError, match="q gave no unused DLPack capsule"):
        fmha.attention(**{**qkv(), "q": used})
    with pytest.raises(ValueError, match="q is not on a GPU"):
        fmha.attention(**{**qkv(), "q": np.ones((2, 5, 4, 64), np.float16)})


def test_borrowed_memory_is_held_until_its_launch_has_ended(cu):
    inputs = qkv()
    alive = weakref.ref(inputs["q"])
    cu.busy.add(0)
    fmha.attention(**{**inputs, "q": Producer(inputs.pop("q"))})
    fmha.attention(Producer(empty(2, 5, 4, 64)), **inputs)
    assert alive() is not None
    cu.busy.clear()
    fmha.attention(Producer(empty(2, 5, 4, 64)), **inputs)
    assert alive() is None
