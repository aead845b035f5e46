"""Generated inputs suit the models that have rules for their sizes and values."""

import numpy as np
import onnx
import pytest
from harness import normal, parse


def decoder(total):
    """It fails unless the mask covers the cache and the new tokens."""
    slots = [f"{layer}.{kind}" for layer in range(3) for kind in ("key", "value")]
    pasts = ", ".join(f'float[batch, 1, past_length, 1] "past.{slot}"' for slot in slots)
    presents = ", ".join(f'"present.{slot}"' for slot in slots)
    nodes = " ".join(f'"present.{s}" = Concat<axis = 2>("past.{s}", new)' for s in slots)
    model = parse(
        f"""g (int64[batch, length] input_ids, int64[batch, total] attention_mask,
               int64[batch, length] position_ids, {pasts}) => (seen, positions, {presents}) {{
            ids = Cast<to = 1>(input_ids)  new = Unsqueeze(ids, axes)  {nodes}
            keys = Squeeze("present.0.key", axes)  mask = Cast<to = 1>(attention_mask)
            seen = Concat<axis = 0>(mask, keys)  positions = Identity(position_ids) }}""",
        axes=np.int64([1, 3]),
    )
    model.graph.input[1].type.tensor_type.shape.dim[1].dim_param = total
    onnx.save(model, "m.onnx")


@pytest.mark.parametrize(
    ("total", "dims", "past", "new"),
    [
        ("total", [], 0, 1),
        ("total", ["length=3"], 0, 3),
        ("total", ["length=3", "past_length=5"], 5, 3),
        ("total", ["length=3", "total=7"], 4, 3),
        ("past_length + 1", ["length=3", "past_length=5"], 5, 3),
        ("length", ["length=3", "past_length=5"], 5, 3),
    ],
)
def test_a_language_model_gets_a_consistent_step(command, total, dims, past, new):
    decoder(total)
    status, _, err = command("run", "m.onnx", "-o", "o.npz", *(f"--dim={dim}" for dim in dims))
    assert status == 0 and "first sizes" not in err
    saved = np.load("o.npz")
    assert saved["seen"][0].tolist() == [1] * (past + new)
    assert saved["positions"].tolist() == [list(range(past, past + new))]


@pytest.mark.parametrize("name", ["run", "inspect", "verify"])
def test_a_cache_takes_one_row(command, name):
    decoder("total")
    _, out, err = command(name, "m.onnx")
    assert out.count("present.") == 1 and "present.{0..2}.{key,value}" in out
    assert err.count("past.") == 1 and '"past.{0..2}.{key,value}"' in err
    assert command(name, "m.onnx", "--json").out.count('"present.') >= 6


def test_a_size_that_is_a_sum_of_others_is_computed(command):
    model = parse("g (float[a] x, float[b] y, float[c] z) => (r) { r = Concat<axis=0>(x, y, z) }")
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "a + 2*b + 1"
    onnx.save(model, "m.onnx")
    assert '"z": float32 (14,)' in command("run", "m.onnx", "--dim=a=3", "--dim=b=5").err


@pytest.mark.parametrize("name", ["run", "inspect", "verify"])
def test_other_sizes_are_tried(command, name):
    text = """g (float[?, ?] sound, float[2, ?, 4] state) => (y) {
        h = MatMul(sound, w)  k = Unsqueeze(h, zero)  y = Concat<axis = 0>(state, k) }"""
    onnx.save(parse(text, w=normal(512, 4), zero=np.int64([0])), "m.onnx")
    status, _, err = command(name, "m.onnx")
    assert status == 0 and "(1, 512)" in err and "(2, 1, 4)" in err
    assert "--shape sound=NxN --shape state=2xNx4" in err


def test_an_image_gets_three_channels(command):
    text = "g (float[n, c, h, w] x) => (y) { y = Conv<strides = [16, 16]>(x, k) }"
    onnx.save(parse(text, k=normal(2, 3, 16, 16)), "m.onnx")
    assert "(1, 3, 16, 16)" in command("run", "m.onnx").err


def test_the_error_says_which_sizes_to_give(command):
    onnx.save(parse("g (float[b, n] x) => (y) { y = MatMul(x, w) }", w=normal(37, 4)), "m.onnx")
    status, _, err = command("run", "m.onnx", "--dim", "b=2")
    assert status == 1 and err.endswith("or: --dim n=N\n")
    assert "--dim" not in command("run", "m.onnx", "--dim", "b=2", "--dim", "n=2").err
    assert command("run", "m.onnx", "--dim", "n=37").status == 0


def test_a_sample_rate_and_a_speed_are_plausible(command):
    text = "g (int64 sr, float[1] speed) => (a, b) { a = Identity(sr)  b = Identity(speed) }"
    onnx.save(parse(text), "m.onnx")
    command("run", "m.onnx", "-o", "o.npz")
    assert [array.item() for array in np.load("o.npz").values()] == [16000, 1]
