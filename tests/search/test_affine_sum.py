"""The generic kernel on any affine maps, not only those that the search makes."""

import numpy as np
import pytest
from harness import assert_close, fix_shapes, normal, reference, single

import graphkiln


def model_of(x, **attributes):
    model, feeds = single("ai.graphkiln.AffineSum", x, **attributes)
    model.opset_import.add(domain="ai.graphkiln", version=1)
    return fix_shapes(model, feeds), feeds


@pytest.mark.parametrize("seed", range(60))
def test_random_maps(seed):
    random = np.random.default_rng(seed)
    extents, sizes, shape = (random.integers(1, 6, 3).tolist() for _ in range(3))
    writes, reads = random.choice([-1, 0, 0, 0, 1, 1, 2], (2, 3, 4))
    if seed % 2:  # a run of contiguous elements, which may be out of line with the rows
        extents[2] = shape[2] = 19
        sizes[2] = 19 * 2
        writes[:, 2] = reads[:, 2] = 0, 0, 1
        writes[2], reads[2] = (0, 0, 1, seed % 3), (0, 0, 1, 0)
    x = normal(*shape)
    expected = np.zeros(sizes, np.float32)
    for point in np.ndindex(*extents):
        to, source = writes @ (*point, 1), reads @ (*point, 1)
        if min(*to, *source) >= 0 and (to < sizes).all() and (source < shape).all():
            expected[tuple(to)] += x[tuple(source)]
    model, feeds = model_of(
        x,
        extents=extents,
        sizes=sizes,
        writes=writes.ravel().tolist(),
        reads=reads.ravel().tolist(),
        writes_image=int(seed % 5 == 0),
        reads_image=int(seed % 7 == 0),
    )
    for optimize in (False, True):
        assert_close(graphkiln.load(model, optimize=optimize).run(feeds)["y0"], expected)
    assert_close(reference(graphkiln.load(model).to_onnx(), feeds)[0], expected)


@pytest.mark.parametrize(
    "change",
    [
        {"extents": [0]},
        {"extents": [2**27]},
        {"sizes": [-4]},
        {"sizes": [2, 2]},
        {"reads": [1]},
        {"writes": [2**62, 0]},
    ],
)
def test_malformed_attributes(change):
    attributes = {"extents": [4], "sizes": [4], "writes": [1, 0], "reads": [1, 0]} | change
    model, feeds = model_of(normal(4), **attributes)
    with pytest.raises(graphkiln.Error, match=next(iter(change))):
        graphkiln.load(model).run(feeds)
