"""From TorchDynamo's graph to a pure function in the operators that PyTorch's exporter knows.

AOTAutograd does the tracing. Around each call it also writes mutated inputs back, and rebuilds the
outputs that are views.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.export import exported_program
from torch.onnx._internal.exporter import _decomp

from graphkiln.errors import UnsupportedError
from graphkiln.pytorch import corrections, translation


def compiled(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    make_runner: Callable[[translation.Translated], Callable[..., Any]],
) -> Callable[..., Any]:
    for node in module.graph.output_node().all_input_nodes:
        if getattr(node.meta.get("example_value"), "grad_fn", None):
            _refuse_gradients()

    def compile_pure(pure: torch.fx.GraphModule, _: object) -> Callable[..., Any]:
        static = torch._guards.TracingContext.get().fw_metadata
        weights = set(static.static_input_indices) - set(static.mutated_inp_runtime_indices)
        return make_runner(translation.translate(pure, weights))

    composites, decompositions = _decompositions()
    trace = aot_autograd(
        inference_compiler=compile_pure,
        fw_compiler=_refuse_gradients,
        decompositions=decompositions,
    )
    # As in an export, linear layers and attention stay whole, and the optimizer knows their forms.
    with exported_program._override_composite_implicit_decomp(composites):
        function: Callable[..., Any] = trace(module, examples)
    return function


@functools.cache
def _decompositions() -> Any:
    known = set(_decomp.get_onnx_implemented_overloads(translation.registry()))
    table = _decomp.create_onnx_friendly_decomposition_table(known - corrections.DECOMPOSED)
    del table[torch.ops.aten.lift_fresh.default]  # That is how tracing meets a literal tensor.
    table |= corrections.TABLE
    return exported_program._split_decomp_table_to_cia_and_python_decomp(table)


def _refuse_gradients(*_: object) -> NoReturn:
    raise UnsupportedError(
        "this call asks for gradients, and Graphkiln computes none: make it under "
        "torch.no_grad() or torch.inference_mode(), and train with the module that is not compiled"
    )
