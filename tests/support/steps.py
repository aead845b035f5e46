"""What a run really executes, so that a test of a tuned kernel cannot pass without it."""

import harness

import graphkiln
from graphkiln import _core

# The step of a convolution in groups of 2, 4 or 8.
SMALL_GROUPS = "conv:f32@1" if _core.instruction_set() == "baseline" else "small-groups@1"


def steps_of(model, feeds):
    """Each as "kernel", the ":type" of its packed weights, and its result's innermost "@axis"."""
    loaded = graphkiln.load(model)
    return [
        f"{kernel}{':' * bool(micro)}{micro.partition('-')[0]}@{axis}"
        for _, kernel, *_, micro, axis in loaded._core.profile(loaded._executable.ordered(feeds))
    ]


def check(model, feeds, expected=None, tolerance=1e-5, *, runs):
    """As `harness.check`. Copies aside, the steps must be `runs`. Without "@", any layout does."""
    operators = harness.check(model, feeds, expected, tolerance)
    steps = [step for step in steps_of(model, feeds) if not step.startswith(("copy@", "concat@"))]
    wanted = runs.split()
    assert len(steps) == len(wanted), steps
    assert [
        s if "@" in w else s.split("@")[0] for s, w in zip(steps, wanted, strict=True)
    ] == wanted
    return operators
