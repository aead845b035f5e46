"""The exact test, and the correction of programs that are only partly right."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest
from programs import check_on_the_engine, stage

from graphkiln.search import mutation
from graphkiln.search.derivation import derive
from graphkiln.search.equivalence import Field, are_equal, differences
from graphkiln.search.expressions import Patched, kernel_of

SAME = stage("Conv", (2, 3, 8, 9), (4, 3, 3, 3), pads=[1] * 4)


def test_images_joined_along_the_width_get_their_seam_corrected():
    joined = next(m for m in mutation.mutants(SAME) if kernel_of(m).shape == (1, 4, 8, 18))
    assert not are_equal(SAME, joined)
    program = mutation.corrected(SAME, joined)
    seams = {(box[0], box[3]) for box, _ in program.patches}
    assert seams == {(range(1), range(8, 9)), (range(1, 2), range(1))}
    assert are_equal(SAME, program)
    check_on_the_engine(SAME, program)
    assert not are_equal(SAME, Patched(joined, program.patches[:1]))


@pytest.mark.parametrize(
    "original",
    [
        stage("Conv", (4, 2, 10, 12), (3, 2, 3, 3), pads=[1] * 4),
        stage("Conv", (1, 2, 12, 12), (3, 2, 3, 3), pads=[2] * 4, dilations=[2, 2]),
        stage("ConvTranspose", (2, 2, 6, 6), (2, 3, 4, 4), pads=[1] * 4, strides=[2, 2]),
    ],
)
def test_every_corrected_mutant_is_equal(original):
    programs = [mutation.corrected(original, mutant) for mutant in mutation.mutants(original)]
    assert any(programs)
    for program in filter(None, programs):
        assert are_equal(original, program)
        check_on_the_engine(original, program)


def test_wrong_candidates_are_rejected():
    shifted = stage("Conv", (2, 3, 8, 9), (4, 3, 3, 3), pads=[1, 0, 1, 2])
    dilated = stage("Conv", (2, 3, 8, 9), (4, 3, 3, 3), pads=[2] * 4, dilations=[2, 2])
    for wrong in (shifted, dilated):
        assert not are_equal(SAME, wrong)
        assert mutation.corrected(SAME, wrong) is None


def damaged(program, draw):
    """One number changed, in one stage."""
    inner = [i for i, operand in enumerate(program.operands) if hasattr(operand, "iterators")]
    if inner and draw.random() < 0.6:
        operands, i = list(program.operands), draw.choice(inner)
        operands[i] = damaged(operands[i], draw)
        return program._replace(operands=tuple(operands))
    offsets, iterators = list(program.offsets), list(program.iterators)
    i = draw.randrange(len(iterators))
    match draw.randrange(3):
        case 0:
            offsets[draw.randrange(len(offsets))] += draw.choice([-1, 1])
        case 1:
            iterators[i] = replace(iterators[i], extent=iterators[i].extent + draw.choice([-1, 1]))
        case 2:
            steps = list(iterators[i].steps)
            steps[draw.choice(np.flatnonzero(steps))] *= 2
            iterators[i] = replace(iterators[i], steps=tuple(steps))
    return program._replace(offsets=tuple(offsets), iterators=tuple(iterators))


@pytest.mark.parametrize(
    "original",
    [
        SAME,
        stage("Conv", (1, 2, 11, 12), (3, 2, 3, 3), pads=[2] * 4, dilations=[2, 2]),
        stage("ConvTranspose", (2, 2, 6, 5), (2, 3, 4, 3), pads=[1] * 4, strides=[2, 2]),
    ],
)
def test_the_boxes_hold_every_position_that_differs(original):
    draw, field = random.Random(0), Field(0)
    programs = [found.program for found in itertools.islice(derive(original), 30)]
    everywhere = list(np.indices(original.shape).reshape(len(original.shape), -1))
    expected = field.values(original, everywhere)
    partly_wrong = 0
    for _ in range(40):
        wrong = damaged(draw.choice(programs), draw)
        differs = (field.values(wrong, everywhere) != expected).reshape(original.shape)
        covered = np.zeros(original.shape, bool)
        for region in differences(original, wrong, field):
            covered[np.ix_(*map(sorted, region))] = True
        assert not (differs & ~covered).any()
        assert covered.any() == differs.any()
        partly_wrong += covered.any() and not covered.all()
    assert partly_wrong >= 5
