"""What the tests of the indexing, window and vision operators share."""

import numpy as np
import pytest
from harness import single

import graphkiln


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def refused(message, op_type, *inputs, **options):
    """Expects an error that names the node and holds `message`, with the optimizer on and off."""
    model, feeds = single(op_type, *inputs, **options)
    for optimize in (False, True):
        with pytest.raises(graphkiln.Error, match=f'{op_type} "node".*{message}'):
            graphkiln.load(model, optimize=optimize).run(feeds)
