"""The backend of `torch.compile(module, backend="graphkiln")`. See docs/pytorch.md."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

from graphkiln.errors import Error, InputError, UnsupportedError

__all__ = ["backend"]


def backend(
    module: Any,
    examples: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one graph of TorchDynamo's. PyTorch finds this function by an entry point."""
    import torch

    try:
        try:
            from graphkiln.pytorch import runner, tracing
        except ImportError as error:
            raise UnsupportedError(
                'torch.compile needs PyTorch 2.13 and onnxscript, which the extra "torch" adds. '
                f"With PyTorch {torch.__version__}: {error}"
            ) from error
        if mode is not None:
            raise InputError(f"mode={mode!r} is for PyTorch's own backend; leave it out")
        settings = runner.Options.checked(options or {})
        return tracing.compiled(module, examples, lambda graph: runner.Runner(graph, settings))
    except Error as error:
        if torch._dynamo.config.suppress_errors:
            raise
        return _raising(type(error), str(error))


def _raising(kind: type[Error], message: str) -> Callable[..., NoReturn]:
    """TorchDynamo would bury an error from here in one of its own, but not one from the call."""

    def call(*_: Any) -> NoReturn:
        raise kind(message)

    return call
