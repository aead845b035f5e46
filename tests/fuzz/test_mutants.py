"""A short round of what `nox -s fuzz` does at length."""

import os
import signal

import contrib_cases
import onnx
import pytest
import seeds
import trials
from conformance import node_cases
from mutants import try_mutants
from mutations import MUTATIONS, Mutator
from random_graphs import Graph
from random_steps import IMAGES, MOVES, POINTWISE, ROWS

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")


@pytest.fixture(scope="module")
def random_models():
    models = []
    for seed in range(100):
        g = Graph(seed)
        g.input(g.pick(["batch", 1]), g.pick([3, 16]), g.pick(["height", 5]), 8)
        g.grow(POINTWISE + MOVES + ROWS + IMAGES, 4)
        models.append(seeds.with_defaults(g.model(), g.feeds()))
    return [model for model in models if model]


@pytest.fixture(scope="module")
def standard_models():
    models = []
    for case in node_cases()[::3]:
        names = (info.name for info in case.model.graph.input)
        feeds = dict(zip(names, case.data_sets[0][0], strict=False))
        models.append(seeds.with_defaults(case.model, feeds))
    return [model for model in models if model]


@pytest.fixture(scope="module")
def contrib_models():
    cases = [*contrib_cases.cases(), contrib_cases.sparse_attention(1, [40])]
    return [seeds.with_defaults(*case) for case in cases]


@pytest.mark.parametrize("kind", ["random_models", "standard_models", "contrib_models"])
def test_mutants_run_or_are_refused(kind, request):
    ran, reports = try_mutants(request.getfixturevalue(kind), range(400))
    assert reports == {}
    assert 80 < ran < 320


@pytest.mark.parametrize("mutation", dict.fromkeys(MUTATIONS), ids=lambda m: m.__name__)
def test_each_mutation_applies(mutation, random_models):
    """The mutator passes over any that raises, which would hide a broken one."""
    changed = 0
    for seed, data in enumerate(random_models):
        model = onnx.ModelProto.FromString(data)
        changed += Mutator(model, seed).attempt(mutation) and model.SerializeToString() != data
    assert changed > 10


def test_each_way_to_fail_is_reported():
    def spin():
        # Its own timer: a short one for every task would also stop those that fail in other ways.
        assert signal.setitimer(signal.ITIMER_PROF, 0.01)[0] > 0
        while True:
            pass

    tasks = [lambda: True, lambda: os._exit(3), spin, lambda: bytes(2**31), lambda: True]
    ran, reports = trials.isolated(lambda number: tasks[number](), range(5))
    assert (ran, list(reports)) == (2, [1, 2, 3])
    assert "timer expired" in reports[2]
    assert "MemoryError" in reports[3]
