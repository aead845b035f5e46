"""Compares a device with the native CPU."""

import pytest
from harness import assert_close

import graphkiln


def load(model, device, **options):
    """Skips the test on a real prefix that was built without an operator that the model needs."""
    try:
        return graphkiln.load(model, device=device, **options)
    except graphkiln.UnsupportedError as error:
        obstacles = str(error).splitlines()[1:-1]
        if device != "hidden" and obstacles and all("InfiniOps' " in o for o in obstacles):
            pytest.skip(obstacles[0].strip())
        raise


def agree(model, feeds, device, tolerance=1e-5, **options):
    """Three runs, since a device that can record replays the later ones."""
    expected = list(graphkiln.load(model, optimize=False).run(feeds).values())
    loaded = load(model, device, **options)
    for _ in range(3):
        assert_close(list(loaded.run(feeds).values()), expected, tolerance)
    return loaded
