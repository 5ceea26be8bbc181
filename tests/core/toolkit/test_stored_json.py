import json
import math
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hookfit import UsageError
from hookfit.toolkit import check_json, json_checksum, read_json

SHAPE = {
    "step": int,
    "scores": {str: [float]},
    "mode": ("min", "max", None),
    "name": str.isidentifier,
}
GOOD = {"step": 3, "scores": {"a": [1, 0.5]}, "name": "x", "added later": [None]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_the_right_shape_is_returned(encoding):
    Path("a.json").write_text(json.dumps(GOOD, indent=2), encoding=encoding, newline="\r\n")
    assert read_json(Path("a.json"), SHAPE) == GOOD


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"step": None}, "its 'step' is missing"),
        ({"step": True}, "its 'step' is True, not a count"),
        ({"step": -1}, "its 'step' is -1, not a count"),
        ({"step": 2**63}, "not a count"),
        ({"scores": []}, r"its 'scores' is \[\], not an object"),
        ({"scores": {"a": ""}}, "its 'scores.a' is '', not a list"),
        ({"scores": {"a": [1, math.nan]}}, r"its 'scores.a\[1\]' is nan, not a finite number"),
        ({"scores": {"a": [10**400]}}, "not a finite number"),
        ({"mode": "best"}, "its 'mode' is 'best', which is not allowed"),
        ({"name": "a b"}, "its 'name' is 'a b', which is not allowed"),
        ({"name": 5}, "its 'name' is 5, which is not allowed"),
    ],
)
def test_a_wrong_field_is_named_with_its_file(change, cause):
    Path("a.json").write_text(json.dumps(GOOD | change))
    with pytest.raises(UsageError, match=rf"a\.json is damaged: .*{cause}"):
        read_json(Path("a.json"), SHAPE)
    with pytest.raises(KeyError, match=cause):
        check_json(GOOD | change, SHAPE, KeyError)


@given(st.text('[]{}"\\a\n'), st.integers(30, 35))
def test_only_real_brackets_count_as_depth(text, depth):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    raw = json.dumps(value).encode()
    if depth <= 32:
        assert read_json(raw) == value
    else:
        with pytest.raises(UsageError, match="nested over 32"):
            read_json(raw)


def test_the_limits():
    assert read_json(b"[1] ", max_bytes=4) == [1]
    with pytest.raises(UsageError, match="larger than"):
        read_json(b"[1]  ", max_bytes=4)
    with pytest.raises(UsageError, match="over 4,000,000 values"):
        read_json(b"[" + b"0," * 4_000_000 + b"0]")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_waited_for():
    os.mkfifo("a.json")
    with pytest.raises(UsageError, match="not a regular file"):
        read_json(Path("a.json"))


def test_a_checksum_is_of_the_values_alone():
    same = json.loads(json.dumps(GOOD, indent=4, sort_keys=True))
    assert json_checksum(GOOD) == json_checksum(same) != json_checksum(GOOD | {"step": 4})
