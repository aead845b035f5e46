"""Sessions keep state in the engine, and append to a cache in place."""

import numpy as np
import pytest
from harness import assert_close, normal, parse, reference

import graphkiln

STATE = {f"present{i}": f"past{i}" for i in range(3)}


def decoder():
    """Three equal layers of attention over a cache."""
    layers = "".join(
        f"""new{i} = MatMul(x{i}, w{i})
        present{i} = Concat<axis=2>(past{i}, new{i})
        keys{i} = Transpose<perm=[0, 1, 3, 2]>(present{i})
        scores{i} = MatMul(x{i}, keys{i})
        weights{i} = Softmax(scores{i})
        x{i + 1} = MatMul(weights{i}, present{i})
        """
        for i in range(3)
    )
    caches = [
        ", ".join(f"float[batch, 2, ?, 16] {name}" for name in names)
        for names in (STATE.values(), STATE)
    ]
    return parse(
        f"g (float[batch, 2, ?, 16] x0, {caches[0]}) => (float[batch, 2, ?, 16] x3, {caches[1]})"
        f"{{ {layers} }}",
        **{f"w{i}": normal(16, 16, seed=i) / 4 for i in range(3)},
    )


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_a_session_equals_feeding_the_outputs_back(seed, optimize):
    model = decoder()
    session = graphkiln.load(model, optimize=optimize).session(STATE)
    cache = {name: np.zeros((seed + 1, 2, 0, 16), np.float32) for name in STATE.values()}
    for step, length in enumerate([5, *[1] * 40, 30, 2, 0, 1]):
        x = normal(seed + 1, 2, length, 16, seed=step)
        result = session.run({"x0": x})
        assert list(result) == ["x3"]
        if length > 0:
            expected, *present = reference(model, {"x0": x} | cache)
            cache = dict(zip(cache, present, strict=True))
            assert_close(result["x3"], expected, 1e-4)
    assert_close(list(session.state.values()), list(cache.values()), 1e-4)


def test_a_token_copies_only_itself():
    model = graphkiln.load(decoder())
    session = model.session(STATE)
    session.run({"x0": normal(1, 2, 100, 16)})
    token = normal(1, 2, 1, 16)
    for _ in range(20):
        steps = session._core.profile(model._executable.ordered({"x0": token}))
        moved = [
            size for _, kernel, _, _, size, *_ in steps if kernel not in ("matmul", "attention")
        ]
        assert moved == [2 * token.nbytes] * 3


def test_sessions_are_independent_and_survive_a_failed_run():
    model = graphkiln.load(decoder())
    a, b = model.session(STATE), model.session(STATE)
    for step in range(4):
        x = normal(1, 2, 1, 16, seed=step)
        with pytest.raises(graphkiln.InputError):
            a.run({"x0": normal(3, 2, 1, 16), "past0": normal(2, 2, 1, 16)})
        model.trim()
        np.testing.assert_array_equal(a.run({"x0": x})["x3"], b.run({"x0": x})["x3"])
    saved = a.state
    b.reset()
    assert b.state == {}
    np.testing.assert_array_equal(b.run({"x0": x} | saved)["x3"], a.run({"x0": x})["x3"])
    assert saved["past0"].shape == (1, 2, 4, 16)


def test_a_cache_with_a_second_name_still_grows_after_saving(tmp_path):
    text = """g (float[?] past, float[?] x) => (y, all) {
        all = Concat<axis=0>(past, x)  y = Identity(all) }"""
    graphkiln.load(parse(text)).save(tmp_path / "m.kiln")
    session = graphkiln.load(tmp_path / "m.kiln").session({"all": "past"})
    assert [session.run({"x": [n]})["y"].tolist() for n in (1, 2)] == [[1], [1, 2]]


def test_lists_give_the_state_its_first_shape():
    text = "g (float[b, ?] past, float[b, ?] x) => (all) { all = Concat<axis=1>(past, x) }"
    session = graphkiln.load(parse(text)).session({"all": "past"})
    session.run({"x": [[1], [2]]})
    assert session.state["past"].tolist() == [[1], [2]]


def test_state_and_results_belong_to_their_owners():
    text = """g (float[2] x, float[2] sum, float[2] last) => (total, same, before) {
        total = Add(x, sum)  same = Identity(x)  before = Identity(last) }"""
    session = graphkiln.load(parse(text)).session({"total": "sum", "same": "last"})
    x = np.empty(2, np.float32)
    for step in range(1, 4):
        x[:] = step
        before = session.run({"x": x})["before"]
        assert before.tolist() == [step - 1] * 2
        before[:] = session.state["sum"][:] = -1
    assert session.state["sum"].tolist() == [6, 6]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"nope": "s"}, 'no output "nope"'),
        ({"y": "nope"}, 'no input "nope"'),
        ({"y": "s", "z": "s"}, "from two outputs"),
        ({"n": "s"}, "cannot feed input"),
        ({"q": "s"}, "has type sequence of float32, so it cannot feed"),
        (["y"], "must be a dict"),
        ({"y": "s"}, "feed it in the first run"),
    ],
)
def test_bad_state_is_named(state, message):
    model = parse("""g (float[?] s) => (y, z, n, seq(float) q) {
        y = Relu(s)  z = Neg(s)  n = Shape(s)  q = SequenceConstruct(s) }""")
    with pytest.raises(graphkiln.InputError, match=message):
        graphkiln.load(model).session(state).run({})
