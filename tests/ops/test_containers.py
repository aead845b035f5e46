import time

import numpy as np
import pytest
from harness import check, normal, parse

import graphkiln


def ints(value):
    return np.array(value, np.int64)


EDITS = """g (seq(float[]) s, float[] x, int64 i) => (inserted, erased, item) {
    inserted = SequenceInsert(s, x, i)
    erased = SequenceErase(s, i)
    item = SequenceAt(s, i)
}"""


@pytest.mark.parametrize("position", [-3, -1, 0, 2])
def test_positions_count_from_either_end(position):
    items = [normal(2), normal(0), normal(3, 1)]
    model = parse(EDITS.replace("[]", "[n]"))
    model.graph.input[0].type.sequence_type.elem_type.tensor_type.ClearField("shape")
    check(model, {"s": items, "x": normal(4), "i": ints(position)})


@pytest.mark.parametrize(("length", "position"), [(0, 0), (2, 2), (2, -3), (2, -(2**63))])
def test_a_position_outside_the_sequence(length, position):
    feeds = {"s": [normal(2)] * length, "x": normal(4), "i": ints(position)}
    with pytest.raises(graphkiln.InputError, match=f"outside a sequence of {length}"):
        graphkiln.load(parse(EDITS)).run(feeds)


@pytest.mark.parametrize("size", ["7", "n"])
@pytest.mark.parametrize("split", [None, 3, [2, 0, 5]])
def test_split_and_join(size, split):
    model = parse(
        f"""g (float[2, {size}] x) => (last, joined, length) {{
            s = SplitToSequence<axis = -1, keepdims = 0>(x{"" if split is None else ", split"})
            last = SequenceAt(s, end)
            joined = ConcatFromSequence<axis = 1, new_axis = {int(split is None)}>(s)
            length = SequenceLength(s)
        }}""",
        end=ints(-1),
        split=ints(split or 0),
    )
    x = normal(2, 7)
    last, length = (x[:, 6], 7) if split is None else (x[:, 6:] if split == 3 else x[:, 2:], 3)
    remaining = check(model, {"x": x}, [last, x, ints(length)])
    # Shapes stay known wherever the number of parts is.
    assert ("SplitToSequence" in remaining) == (size == "n" and not isinstance(split, list))


@pytest.mark.parametrize("split", [0, -1, [3, 3], [8, -1], [2**62] * 4])
def test_impossible_splits(split):
    model = graphkiln.load(parse("g (float[n] x, int64[] k) => (s) { s = SplitToSequence(x, k) }"))
    with pytest.raises(graphkiln.InputError, match=r"cannot split|overflows"):
        model.run({"x": normal(7), "k": ints(split)})


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ([], "is empty"),
        ([normal(2), normal(2, 1)], "number of axes"),
        ([normal(2, 2), normal(2, 3)], "cannot join"),
        ([normal(2), ints([1])], "has type int64"),
        ([normal(2), None], "None"),
    ],
)
def test_sequences_that_cannot_be_joined(items, message):
    model = parse("g (seq(float[]) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }")
    with pytest.raises(graphkiln.InputError, match=message):
        graphkiln.load(model).run({"s": items})


def test_a_list_that_holds_itself():
    items = []
    items.append(items)
    with pytest.raises(graphkiln.InputError, match="nested too deeply"):
        graphkiln.load(parse("g (seq(float[]) s) => (s) {}")).run({"s": items})


def test_returned_items_share_nothing():
    model = parse("g (float[2] x) => (s) { s = SequenceConstruct(x, x, w, w) }", w=normal(2))
    loaded, x = graphkiln.load(model), normal(2)
    for _ in range(2):
        for item in loaded.run({"x": x})["s"]:
            np.testing.assert_array_equal(item, normal(2))
            item[:] = 0
    np.testing.assert_array_equal(x, normal(2))


def test_edits_leave_every_older_version_as_it_was():
    """The Loop edits at random, and each trip also reads the version that it started with."""
    model = parse(
        """g (seq(int64[]) s, int64[n] places, bool[n] adds, int64 n) => (edited, reads, s) {
            edited, reads = Loop<body = b (i, c, old) => (c, new, read) {
                place = Gather(places, i)
                add = Gather(adds, i)
                new = If<then_branch = t () => (more) { more = SequenceInsert(old, i, place) },
                         else_branch = e () => (less) { less = SequenceErase(old, place) }>(add)
                read = SequenceAt(old, place)
            }>(n, , s)
        }"""
    )
    random, start = np.random.default_rng(0), [ints(-i) for i in range(100)]
    items, places, adds, reads = list(start), [], random.random(2000) < 0.6, []
    for i, add in enumerate(adds):
        places.append(random.choice([0, -1, random.integers(len(items))]))
        reads.append(items[places[i]])
        items.insert(places[i], ints(i)) if add else items.pop(places[i])
    feeds = {"s": start, "places": ints(places), "adds": adds, "n": ints(len(adds))}
    check(model, feeds, [items, ints(reads), start])


TRIPS = {
    "append": "new = SequenceInsert(old, i)",
    "prepend": "new = SequenceInsert(old, i, zero)",
    "erase": "new = SequenceErase(old)",
    "rotate": "x = SequenceAt(old, zero) r = SequenceErase(old, zero) new = SequenceInsert(r, x)",
    "carry": """size = SequenceLength(old) some = Greater(size, i)
        new = If<then_branch = t () => (a) { a = Identity(old) },
                 else_branch = e () => (s) {}>(some)""",
}


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("name", TRIPS)
def test_a_trip_does_not_copy_the_sequence(name, optimize):
    """With copies, a trip would take about 30 times as long in the long run."""
    text = f"""g (int64 n) => (length) {{
        numbers = Range(zero, n, one)
        s = SplitToSequence(numbers)
        last, steps = Loop<body = b (i, c, old) => (c, new, i) {{ {TRIPS[name]} }}>(n, , s)
        mapped = SequenceMap<body = m (p) => (p) {{}}>(last)
        length = SequenceLength(mapped)
    }}"""
    model = graphkiln.load(parse(text, zero=ints(0), one=ints(1)), optimize=optimize, threads=1)

    def seconds_per_trip(trips):
        start = time.thread_time()
        length = model.run({"n": ints(trips)})["length"]
        assert length == trips * {"append": 2, "prepend": 2, "erase": 0}.get(name, 1)
        return (time.thread_time() - start) / trips

    assert seconds_per_trip(6400) < 8 * seconds_per_trip(200)


def test_sequence_map_takes_sequences_tensors_and_captures():
    model = parse(
        """g (seq(float[]) s, seq(float[]) t, float x, float z) => (y) {
            y = SequenceMap<body = b (p, q, r) => (u) { u = Sum(p, q, r, z) }>(s, t, x)
        }"""
    )
    items, one = [normal(2), normal(3, 1)], np.array(1, np.float32)
    check(model, {"s": items, "t": items, "x": one, "z": one}, [[2 * x + 2 for x in items]])
    check(model, {"s": [], "t": [], "x": one, "z": one}, [[]])
    with pytest.raises(graphkiln.InputError, match="have 2 and 1 items"):
        graphkiln.load(model).run({"s": items, "t": items[:1], "x": one, "z": one})


@pytest.mark.parametrize("optimize", [False, True])
def test_an_optional_may_come_and_go_between_runs(optimize):
    model = parse(
        """g (optional(float[2]) o) => (has, same, flipped) {
            has = OptionalHasElement(o)
            same = Identity(o)
            flipped = If<
                then_branch = t () => (none) { none = Optional<type = float[2]>() },
                else_branch = e () => (some) { some = Optional(w) }>(has)
        }""",
        w=normal(2, seed=1),
    )
    loaded = graphkiln.load(model, optimize=optimize)
    for value, flipped in [(normal(2), None), (None, normal(2, seed=1))] * 2:
        expected = {"has": value is not None, "same": value, "flipped": flipped}
        np.testing.assert_equal(loaded.run({"o": value}), expected)


@pytest.mark.parametrize("op_type", ["OptionalGetElement", "Neg"])
def test_reading_an_empty_optional(op_type):
    model = graphkiln.load(parse(f"g (optional(float[2]) o) => (y) {{ y = {op_type}(o) }}"))
    with pytest.raises(graphkiln.InputError, match=r"empty|absent"):
        model.run({})
