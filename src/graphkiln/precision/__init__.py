"""Measures what a narrow `precision` costs a model in accuracy, and bounds it.

    model = graphkiln.load("model.onnx", precision="8-bit")
    model, report = graphkiln.precision.limit_error(model, samples, max_error=0.01)

`samples` are one set of feeds or several. `progress` gets a line of text before each step.
"""

from collections.abc import Callable

from graphkiln.model import Model
from graphkiln.precision.report import Layer, Report
from graphkiln.precision.study import Samples, Study
from graphkiln.precision.widening import widened

__all__ = ["Layer", "Report", "limit_error", "measure"]


def measure(
    model: Model, samples: Samples, progress: Callable[[str], None] = lambda _: None
) -> Report:
    """Compares a "16-bit" or "8-bit" model's results, speed and layers with float32's."""
    return Study(model, samples, progress).report(model)


def limit_error(
    model: Model,
    samples: Samples,
    max_error: float,
    progress: Callable[[str], None] = lambda _: None,
) -> tuple[Model, Report]:
    """Keeps just enough layers wider for no output's error on `samples` to exceed `max_error`.

    The result's `layer_precisions` names those layers, and `save` stores them. Its `precision` is
    "32-bit" if nothing narrower will do.
    """
    study = Study(model, samples, progress)
    result = widened(study, max_error)
    return result, study.report(result)
