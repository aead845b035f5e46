"""Valid models to start from. Each holds its inputs as their defaults, so it is a whole test.

As a pytest plugin, this records the small models that the tests run: `-p seeds --seeds FOLDER`.
"""

import contextlib
import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import graphkiln
from graphkiln._engine import sources

LARGEST = 48_000
MOST_ALIKE = 3


def with_defaults(model, feeds):
    """The model's bytes, or None if they are too many to mutate quickly."""
    arrays = {k: np.asarray(x) for k, x in feeds.items() if isinstance(x, np.ndarray | np.generic)}
    if model.ByteSize() + sum(x.nbytes for x in arrays.values()) > LARGEST:
        return None
    seed = onnx.ModelProto.FromString(model.SerializeToString())
    seed.ir_version = max(seed.ir_version, 4)
    for name in arrays.keys() - {tensor.name for tensor in seed.graph.initializer}:
        with contextlib.suppress(ValueError):  # text that is not UTF-8, for one
            seed.graph.initializer.append(onnx.numpy_helper.from_array(arrays[name], name))
    seed.graph.initializer.sort(key=lambda tensor: tensor.name)
    return seed.SerializeToString()


def read(folder):
    return [path.read_bytes() for path in sorted(Path(folder).glob("*.onnx"))]


def pytest_addoption(parser):
    parser.addoption("--seeds", type=Path, required=True)


@pytest.fixture(autouse=True, scope="session")
def record(request):
    folder, seen = request.config.getoption("--seeds"), Counter()
    folder.mkdir(parents=True, exist_ok=True)
    serialized, run, last = sources._serialized, graphkiln.Model.run, [None]

    def note_source(source):
        last[0] = source
        return serialized(source)

    def note_run(self, feeds, *arguments, **keywords):
        results = run(self, feeds, *arguments, **keywords)
        model, last[0] = last[0], None
        if isinstance(model, onnx.ModelProto) and (seed := with_defaults(model, feeds)):
            kind = frozenset((n.op_type, *(a.name for a in n.attribute)) for n in model.graph.node)
            path = folder / f"{hashlib.sha1(seed).hexdigest()[:12]}.onnx"
            if seen[kind] < MOST_ALIKE and not path.exists():
                seen[kind] += 1
                path.write_bytes(seed)
        return results

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_serialized", note_source)
        patch.setattr(graphkiln.Model, "run", note_run)
        yield
