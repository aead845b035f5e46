"""The arguments with which every subcommand names and loads its model."""

import argparse
from pathlib import Path
from typing import Any

from graphkiln import Model, load
from graphkiln._base.files import is_address
from graphkiln._engine import hub
from graphkiln._engine.options import NARROW, PRECISIONS
from graphkiln.benchmark import accuracy
from graphkiln.cli.terminal import note, progress

STRATEGIES = ("tensor", "pipeline")
_MODEL_HELP = "a file, hf://owner/repo[@revision]/path.onnx, or its address on the hub's site"


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f'"{text}" is not a positive whole number')
    return int(text)


def tolerance(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f'"{text}" is not a tolerance')
    return float(text)


def add_arguments(parser: argparse.ArgumentParser, model_help: str = _MODEL_HELP) -> None:
    add_model_argument(parser, model_help)
    parser.add_argument("--device", default="cpu", help="where to run (default: cpu)")
    parser.add_argument("--fallback", choices=["cpu"], help="where to run what the device cannot")
    parser.add_argument("--threads", type=positive, metavar="N", help="default: all usable cores")
    parser.add_argument(
        "--no-optimize",
        dest="optimize",
        action="store_false",
        help="run the graph as imported, on the portable kernels",
    )
    add_disable_argument(parser)
    parser.add_argument(
        "--precision",
        choices=list(PRECISIONS),
        help="the narrowest arithmetic that products may use (default: as the file asks)",
    )


def add_model_argument(parser: argparse.ArgumentParser, model_help: str = _MODEL_HELP) -> None:
    parser.add_argument("model", help=model_help)


def add_disable_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--disable", action="append", default=[], metavar="RULE", help="leave out a rule or pass"
    )


def add_tolerance_argument(parser: argparse.ArgumentParser) -> None:
    narrow = ", ".join(f"{accuracy.tolerance_for(name):g} at {name}" for name in NARROW)
    parser.add_argument(
        "--tolerance",
        type=tolerance,
        help=f"the largest error that counts as right (default: {accuracy.TOLERANCE:g}; {narrow})",
    )


def chosen_tolerance(arguments: argparse.Namespace, precision: str | None) -> float:
    given: float | None = arguments.tolerance
    return accuracy.tolerance_for(precision) if given is None else given


def model_path(arguments: argparse.Namespace) -> Path:
    source: str = arguments.model
    return hub.download(source) if is_address(source) else Path(source)


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The arguments that are for `graphkiln.load`."""
    names = ("device", "threads", "optimize", "fallback", "disable", "precision")
    return {name: getattr(arguments, name) for name in names}


def note_fallbacks(model: Model) -> None:
    for node, device, reason in model.placement:
        if reason:
            note(f"{node} runs on {device}: {reason}")


def load_model(arguments: argparse.Namespace) -> Model:
    path = model_path(arguments)  # A download draws its own progress bar.
    with progress(f"Loading {arguments.model}"):
        model = load(path, **options(arguments))
    note_fallbacks(model)
    return model
