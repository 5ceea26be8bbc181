import json
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path
from threading import Event

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import load_file

from hookfit import Record, UsageError
from hookfit_checkpoint import tensorfile
from hookfit_checkpoint.encoding import decode, encode


def through_a_file(tree):
    node, tensors = encode(tree, "tree")
    tensorfile.write(Path("file"), tensors, {}, Event())
    loaded = {name: tensor.clone() for name, tensor in load_file("file").items()}
    return decode(json.loads(json.dumps(node, allow_nan=False)), loaded)


def assert_identical(found, wanted):
    assert type(found) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)
    elif isinstance(wanted, (numpy.ndarray, numpy.generic)):
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
        assert found.tobytes() == wanted.tobytes()
    elif isinstance(wanted, dict):
        assert_identical(list(found.items()), list(wanted.items()))
    elif isinstance(wanted, (list, tuple)):
        for pair in zip(found, wanted, strict=True):
            assert_identical(*pair)
    elif isinstance(wanted, (set, frozenset)):
        assert sorted(map(repr, found)) == sorted(map(repr, wanted))
    else:
        assert repr(found) == repr(wanted)


keys = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.just("$")
tensors = st.builds(
    lambda shape, dtype: (torch.rand(shape) * 9).to(dtype),
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.complex128]),
)
leaves = st.one_of(
    keys,
    st.floats(),
    st.complex_numbers(),
    st.binary(max_size=4),
    tensors,
    arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=2)),
    st.frozensets(keys, max_size=3),
)
trees = st.recursive(
    leaves,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(keys | st.tuples(keys, keys), inner, max_size=3),
    ),
    max_leaves=12,
)


@given(trees)
def test_any_tree_comes_back_with_its_types(tree):
    assert_identical(through_a_file(tree), tree)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_rarer_types_come_back():
    repeated = torch.sparse_coo_tensor([[1, 1, 0]], [1.0, 2.0, 3.0], (4,), check_invariants=True)
    tree = [
        *(Counter({3: 2}), OrderedDict(b=1, a=2), Record(a=1.0), defaultdict(list, a=[1])),
        *(deque([1.5], maxlen=3), range(1, 9, 2), {1, 2}, bytearray(b"\xff"), Path("a/b")),
        *(torch.Size([2]), torch.float16, torch.device("cuda:1"), 2**200, -0.0, "\ud800"),
        *(numpy.float64(0.1), numpy.int8(3), numpy.bool_(True), numpy.str_(""), numpy.eye(3).T),
        *(repeated, torch.eye(2).to_sparse_csr(), torch.tensor([1j]).conj()),
        {"$": "tensor", "value": "0"},
    ]
    found = through_a_file(tree)
    assert_identical(found, tree)
    assert found[3].default_factory is list
    assert found[-4]._nnz() == 3


def test_views_keep_their_values_their_layout_and_their_ties():
    base = torch.randn(2, 3, 4, 5)
    last = base.contiguous(memory_format=torch.channels_last)
    tree = [last, base, base, base[1], base[..., ::2], base[0, 0, 0].expand(3, 5)]
    found = through_a_file(tree)
    assert_identical(found, tree)
    assert found[0].stride() == last.stride()
    assert found[1].data_ptr() == found[2].data_ptr()


def test_tensors_larger_than_a_piece(monkeypatch):
    monkeypatch.setattr(tensorfile, "_PIECE_BYTES", 64)
    base = torch.randn(3, 7, 50)
    tensors = {"whole": base, "strided": base[:, ::2].mT, "bytes": torch.arange(99).byte()}
    entry = tensorfile.write(Path("file"), tensors, {}, Event())
    torch.testing.assert_close(load_file("file"), tensors, rtol=0, atol=0)
    assert entry["crc32"] == tensorfile.file_checksum(Path("file"))


def holding_itself():
    loop = []
    loop.append(loop)
    return loop


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda: 0, "a function"),
        (namedtuple("Pair", "a b")(1, 2), "a Pair"),
        (numpy.array([None]), "a ndarray of object"),
        (defaultdict(lambda: 0), "factory"),
        (torch.empty(1, device="meta"), "on meta"),
        (holding_itself(), "holds itself"),
    ],
)
def test_what_cannot_be_stored_is_named(value, message):
    with pytest.raises(UsageError, match=rf"tree\['a'\]\[1\].*{message}"):
        encode({"a": [0, value]}, "tree")
