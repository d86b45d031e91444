import tracemalloc

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from vla_rl._wire.packing import pack, unpack

DTYPES = st.sampled_from(["?", "u1", "<i2", ">i4", "<u8", "<f2", "<f4", ">f8", "S3", "<U2"]).map(np.dtype)
ARRAYS = npst.arrays(DTYPES, npst.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3))
PLAIN = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=5) | st.binary()
VALUES = st.recursive(
    PLAIN | ARRAYS | ARRAYS.map(np.transpose) | npst.from_dtype(np.dtype("f4")) | npst.from_dtype(np.dtype("i8")),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3) | st.integers(0, 9), inner),
    max_leaves=6,
)


def plain(value):
    if isinstance(value, np.ndarray | np.generic):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    return [plain(part) for part in value] if isinstance(value, list) else repr(value)


def array(**changes):
    entry = {"__ndarray__": True, "data": bytes(8), "dtype": "<f4", "shape": [2]} | changes
    return msgpack.packb({name.encode(): value for name, value in entry.items()})


def scalar(dtype, data):
    return msgpack.packb({b"__npgeneric__": True, b"data": data, b"dtype": dtype})


def read_or_refused(data):
    """What is read must be data that can be sent again."""
    try:
        value = unpack(data, 1000)
    except ValueError as error:
        assert str(error)
    else:
        assert pack(unpack(pack(value))) == pack(value)


@given(VALUES)
def test_values_come_back_as_they_went(value):
    assert plain(unpack(pack(value))) == plain(value)


@pytest.mark.filterwarnings("error")
@given(VALUES, st.lists(st.tuples(st.integers(0, 999), st.integers(0, 2), st.binary(max_size=2)), min_size=1))
def test_damaged_messages_are_read_or_refused(value, edits):
    data = bytearray(pack([np.arange(3), np.float32(1), value]))
    for place, removed, added in edits[:3]:
        data[place % len(data) : place % len(data) + removed] = added
    read_or_refused(bytes(data))


@pytest.mark.filterwarnings("error")
@settings(max_examples=200)
@given(
    st.from_regex(r"[<|][biufSUOVcM][0-9]{1,2}(,\(2)?", fullmatch=True) | DTYPES.map(lambda dtype: dtype.str) | PLAIN,
    PLAIN,
    st.lists(st.integers(-1, 4) | PLAIN, max_size=3) | PLAIN,
)
def test_forged_arrays_and_scalars_are_read_or_refused(dtype, data, shape):
    read_or_refused(array(dtype=dtype, data=data, shape=shape))
    read_or_refused(scalar(dtype, data))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        pack([1, 2])[:-1],
        pack(1) + b"\x01",
        b"\x91" * 5000 + b"\x01",
        array(dtype="|O8", shape=[1]),
        array(dtype="<c8", shape=[1]),
        array(dtype="<f4,<f4", shape=[1]),
        array(shape=[3]),
        array(shape=[-1]),
        array(shape=[2**40, 2**40]),
        scalar("|u1", 256),
        scalar("<f2", 1e9),
        scalar("<f4", [1.0, 2.0]),
        scalar("|S1", 50_000_000),
        msgpack.packb([[{}] * 900] * 900),
        b"\xdd" + (4_000_000).to_bytes(4) + b"\x80" * 4_000_000,
    ],
    ids=range(16),
)
def test_malformed_messages_are_refused_in_little_memory(data):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"\w"):
            unpack(data, 1000)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_an_array_is_read_from_its_documented_layout():
    read = unpack(array(data=b"\x00\x01\x00\x02\x01\x00", dtype=">u2", shape=[3, 1]))
    assert read.tolist() == [[1], [2], [256]] and not read.flags.writeable


def test_our_own_data_has_no_limit_on_entries():
    value = [{"step": step} for step in range(50_000)]
    assert unpack(pack(value)) == value


@pytest.mark.parametrize("value", [np.array([None]), np.ones(1, complex), np.zeros(1, "i4,i4"), {1}])
def test_only_data_is_sent(value):
    with pytest.raises(TypeError, match="Cannot send"):
        pack(value)
