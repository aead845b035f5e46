"""The stand-ins have the faults that they claim, when nothing guards against them."""

import numpy as np
import pytest
from harness import normal

from graphkiln import devices
from graphkiln.devices.plugin import Queue


def opened(index=0):
    return Queue(devices.installed_plugin().load(), "hidden", index)


def product_error(queue, slot, depth):
    a, b, y = normal(8, depth), normal(depth, 8, seed=1), np.zeros((8, 8), np.float32)
    queue.call("Gemm", slot, [a, b, None, 1.0, 0.0, 0, 0, y])
    return abs(y - a @ b).max() / abs(a @ b).max()


@pytest.mark.parametrize(
    ("prefix", "gemm", "cast", "exp"),
    [
        ("nvidia", [0, 1], [], []),
        ("nvidia+aten", [0, 1, 2], [], [8]),
        ("ascend+aten", [0, 2], [0], [8]),
        ("cambricon", [0], [], []),
    ],
)
def test_slots(prefix, gemm, cast, exp, stand_in):
    stand_in(prefix)
    assert [opened().slots(name) for name in ("Gemm", "Cast", "Exp")] == [gemm, cast, exp]


def test_only_a_long_native_product_is_in_tf32(stand_in):
    stand_in("nvidia+aten")
    assert 1e-5 < product_error(opened(), 0, 64) < 1e-3
    assert product_error(opened(), 0, 4) < 1e-6
    assert product_error(opened(), 2, 64) < 1e-6


def test_a_thread_keeps_the_handle_of_its_first_device(stand_in):
    stand_in("nvidia")
    assert product_error(opened(0), 0, 4) < 1e-6
    assert product_error(opened(1), 0, 4) == 1
