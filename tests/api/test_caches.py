"""Sessions find a model's caches by their names, start them empty, and cut them back."""

import numpy as np
import pytest
from harness import assert_close, normal, parse

import graphkiln

both_ways = pytest.mark.parametrize("optimize", [False, True])


def growing(past="past", present="present", dtype="float"):
    return parse(f"""g ({dtype}[batch, ?, 4] x, {dtype}[?, ?, size] "{past}")
        => ({dtype}[batch, ?, 4] y, {dtype}[?, ?, size] "{present}") {{
        twice = Add(x, x)
        "{present}" = Concat<axis=1>("{past}", twice)
        y = Add("{present}", "{present}") }}""")


def windowed(size, cut_first=False):
    nodes = (
        "kept = Slice(past, start, end, axis)  present = Concat<axis=1>(kept, x)  y = Neg(present)"
        if cut_first
        else "all = Concat<axis=1>(past, x)  present = Slice(all, start, end, axis)  y = Neg(all)"
    )
    text = f"g (float[b, ?, 4] x, float[b, ?, 4] past) => (y, present) {{ {nodes} }}"
    return parse(text, start=[-size], end=[2**62], axis=[1])


@pytest.mark.parametrize(
    ("past", "present"),
    [
        ("past_key_values.0.key", "present.0.key"),
        ("past_key_values.11.decoder.value", "present.11.decoder.value"),
        ("past_key_values_key_0", "present_key_values_key_0"),
        ("past_key_3", "present_key_3"),
        ("past_value_self_0", "present_value_self_0"),
        ("past_7", "present_7"),
        ("past.2.conv", "present.2.conv"),
        ("past_conv.2", "present_conv.2"),
        ("past", "present"),
    ],
)
def test_the_usual_names_pair(past, present):
    session = graphkiln.load(growing(past, present)).session()
    assert session.length == 0
    assert list(session.run({"x": normal(2, 3, 4)})) == ["y"]
    assert session.state[past].shape == (2, 3, 4)
    assert session.length == 3


@pytest.mark.parametrize("names", [("past.0", "present.1"), ("pasta", "presenta"), ("h", "hn")])
def test_other_names_must_be_given(names):
    with pytest.raises(graphkiln.InputError, match="say which feeds which"):
        graphkiln.load(growing(*names)).session()


@both_ways
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_truncated_session_goes_on_from_there(name, dtype, optimize):
    session = graphkiln.load(growing(dtype=name), optimize=optimize).session()
    session.truncate(0)
    random, seen = np.random.default_rng(0), np.zeros((2, 0, 4), dtype)
    for step in range(40):
        x = normal(2, int(random.integers(1, 12)), 4, seed=step).astype(dtype)
        seen = np.concatenate([seen, x], 1)
        assert_close(session.run({"x": x})["y"], 4 * seen)
        if step % 3 == 0:
            seen = seen[:, : random.integers(seen.shape[1] + 1)]
            session.truncate(seen.shape[1])
        assert session.length == seen.shape[1]
        assert_close(session.state["past"], 2 * seen)


@pytest.mark.parametrize("length", [-1, 4, 2**70, 1.5, None])
def test_a_length_must_be_one_that_the_session_had(length):
    session = graphkiln.load(growing()).session()
    session.run({"x": normal(1, 3, 4)})
    with pytest.raises(graphkiln.InputError, match="3"):
        session.truncate(length)
    assert session.length == 3


@both_ways
@pytest.mark.parametrize("cut_first", [False, True])
def test_a_window_can_be_truncated_until_it_slides(cut_first, optimize):
    session = graphkiln.load(windowed(4, cut_first), optimize=optimize).session()
    x = normal(2, 8, 4)
    session.run({"x": normal(2, 1, 4)})
    session.truncate(0)
    session.run({"x": x[:, :4]})
    session.truncate(2)
    assert_close(session.run({"x": x[:, 2:5]})["y"], -x[:, :5])
    for end in (6, 7, 8):
        assert_close(session.run({"x": x[:, end - 1 : end]})["y"], -x[:, end - 5 : end])
        assert session.length == end
    session.truncate(8)
    with pytest.raises(graphkiln.InputError, match='"past" is a window that has dropped'):
        session.truncate(3)


@both_ways
def test_recurrent_state_starts_as_zeros_and_cannot_be_truncated(optimize):
    model = parse(
        """g (float[b, ?, 4] x, float[b, ?, 4] past_key, float[?, 1, 4] past_sum)
        => (present_key, present_sum) {
        present_key = Concat<axis=1>(past_key, x)
        sum = ReduceMax<keepdims=1>(x, axis)
        present_sum = Add(past_sum, sum) }""",
        axis=[1],
    )
    session = graphkiln.load(model, optimize=optimize).session()
    x = normal(2, 3, 4)
    session.run({"x": x})
    with pytest.raises(graphkiln.InputError, match='"past_sum" is not a cache'):
        session.truncate(1)
    assert_close(list(session.state.values()), [x, x.max(1, keepdims=True)])


@both_ways
def test_a_merged_decoder_keeps_its_first_cross_attention(optimize):
    cross = "past_key_values.0.encoder.key"
    model = parse(
        f"""g (bool cached, float[b, ?, 4] x, float[b, ?, 4] past, float[b, frames, 4] "{cross}")
        => (y, present, "present.0.encoder.key") {{
        y, present, "present.0.encoder.key" = If(cached) <
            then_branch = later () => (a, b, c) {{
                a = Neg("{cross}")  b = Concat<axis=1>(past, x)  c = Identity(nothing) }},
            else_branch = first () => (d, e, f) {{
                d = Abs(x)  e = Identity(x)  f = Relu(x) }}> }}""",
        nothing=normal(0, 1, 4),
    )
    session = graphkiln.load(model, optimize=optimize).session()
    x = normal(2, 3, 4)
    assert list(session.run({"cached": False, "x": x})) == ["y"]
    for _ in range(2):
        session.truncate(2)
        assert_close(session.run({"cached": True, "x": x})["y"], -np.maximum(x, 0))
    assert session.length == 5


def test_cross_attention_is_fed_once():
    model = parse("""g (float[1, ?] x, float[1, ?] past_key_self_0, float[1, 2] past_key_cross_0)
        => (y, present_key_self_0) {
        present_key_self_0 = Concat<axis=1>(past_key_self_0, x)  y = Neg(past_key_cross_0) }""")
    session = graphkiln.load(model).session()
    keys = np.float32([[1, 2]])
    session.run({"x": [[0]], "past_key_cross_0": keys})
    keys[:] = 0
    assert session.run({"x": [[0]]})["y"].tolist() == [[-1, -2]]
    session.reset()
    with pytest.raises(graphkiln.InputError, match='"past_key_cross_0" is missing'):
        session.run({"x": [[0]]})
