"""The suites for `precision`, which fill docs/precision.md.

`precision` times seven models at each setting, against the peers in float32 and on ONNX Runtime's
quantized files. `precision-text` scores tasks on real text. `precision-all` times both settings
against the default on every model of the core and wide suites.
"""

import contextlib
import re
import statistics
from dataclasses import dataclass, field

import numpy as np
import onnx
import publishing
import tasks
from publishing import table
from suite import CORE, make, obtain
from wide import WIDE

from graphkiln import load
from graphkiln.benchmark import accuracy
from graphkiln.benchmark.harness import PEERS, Method
from graphkiln.benchmark.process import EngineError, Process
from graphkiln.benchmark.ratios import geometric_mean, median_ratio
from graphkiln.cli import terminal
from graphkiln.cli.bench import milliseconds
from graphkiln.export.writer import weights

MODELS = CORE | WIDE
TRANSFORMERS = ("bert", "minilm", "vit", "whisper-enc", "convnext", "swin", "deberta")
SETTINGS = {"float32": None, "16-bit": "16-bit", "8-bit": "8-bit"}
NARROW = ("16-bit", "8-bit")


@dataclass
class Contender:
    engine: str
    options: dict
    outputs: list = field(default_factory=list)
    rounds: list = field(default_factory=list)

    @property
    def seconds(self):
        return statistics.median(self.rounds)

    def gain_over(self, other):
        return median_ratio(other.rounds, self.rounds)

    def distance_from(self, other):
        return max(1 - accuracy.cosine(self.outputs, other.outputs), 0)


def ours(path):
    return {
        title: Contender("graphkiln", {"path": str(path), "precision": precision})
        for title, precision in SETTINGS.items()
    }


def take_turns(name, contenders, feeds, arguments, rounds, starts):
    """Each in a process of its own. A peer that refuses its file gets no rounds."""
    rounds, starts = arguments.rounds or rounds, arguments.starts or starts
    for start in range(min(starts, rounds)):
        with contextlib.ExitStack() as stack, terminal.progress(name, animate=False) as show:
            running = []
            for contender in contenders[:: -1 if start % 2 else 1]:
                process = stack.enter_context(Process(contender.engine))
                options = contender.options | {"threads": arguments.threads}
                try:
                    _, contender.outputs = process.ask(
                        "start", contender.engine, feeds, options, True
                    )
                except EngineError as error:
                    if contender.engine == "graphkiln":
                        raise
                    terminal.note(f"{contender.engine} fails on {options['path']}: {error!s:.300}")
                else:
                    running.append((contender, process))
            # Not counted: a second call may still be planning.
            is_short = min(process.ask("turn", 0, False) for _, process in running) < 0.05
            for _ in range(start, rounds, starts):
                for contender, process in running:
                    show(f"{name}: round {len(contender.rounds) + 1} of {rounds}")
                    contender.rounds.append(process.ask("turn", Method.turn_seconds, is_short))


def fastest(contenders):
    return min((c for c in contenders if c.rounds), key=lambda contender: contender.seconds)


def quantized(model):
    """ONNX Runtime's dynamic quantizer, set not to saturate and to leave convolutions alone."""

    def write(path):
        from onnxruntime.quantization import quantize_dynamic

        proto = onnx.load(model)
        del proto.graph.value_info[:]  # The quantizer transposes weights, and leaves these stale.
        quantize_dynamic(proto, path, ["MatMul"], per_channel=True, reduce_range=True)

    path = model.with_name("dynamic.onnx")
    make(path, write)
    return path


def weight_bytes(path):
    """As plain float32, and then as each setting packs them."""
    graphs = [load(path)._compiler.simplified()]
    graphs += (load(path, precision=precision)._core.graph() for precision in SETTINGS.values())
    return [sum(array.nbytes for array in weights(graph)) for graph in graphs]


def ratio_cell(ratio):
    return f"{ratio.value:.2f}×" + (
        f" ({ratio.low:.2f}–{ratio.high:.2f})" if ratio.interval else ""
    )


def ratio_table(header, rows):
    """Each row has a name, plain cells, and ratios. Adds the ratios' geometric means."""
    means = map(geometric_mean, zip(*(ratios for *_, ratios in rows), strict=True))
    rows = [*rows, ("Geometric mean", [""] * len(rows[0][1]), means)]
    return table(header, [[name, *cells, *map(ratio_cell, ratios)] for name, cells, ratios in rows])


def against_peers(names, arguments):
    floats, bytes_, distances, memory = [], [], [], []
    for name in names or TRANSFORMERS:
        model, inputs = obtain(name, MODELS)
        own, small = ours(model), quantized(model)
        plain, lossy = ([Contender(p, {"path": str(f)}) for p in PEERS] for f in (model, small))
        everyone = [*own.values(), *plain, *lossy]
        take_turns(name, everyone, dict(np.load(inputs)), arguments, rounds=16, starts=2)
        peer, eight = fastest(plain), own["8-bit"]
        times = [milliseconds(c.seconds) for c in (peer, own["float32"])]
        floats.append((name, times, [c.gain_over(peer) for c in own.values()]))
        peer = fastest(lossy)
        times = [milliseconds(c.seconds) for c in (peer, eight)]
        bytes_.append((name, times, [eight.gain_over(peer)]))
        # ONNX Runtime comes first among the peers.
        distances.append([name, *(f"{c.distance_from(plain[0]):.1e}" for c in everyone[:3])])
        distances[-1].append(f"{lossy[0].distance_from(plain[0]):.1e}" if lossy[0].rounds else "")
        wide, *sizes = weight_bytes(model)
        memory.append([name, f"{wide / 1e6:.0f}", *(f"{size / wide:.3f}" for size in sizes)])
        terminal.note(f"{name}: {', '.join(map(ratio_cell, floats[-1][2]))} the faster peer")
    return [
        publishing.hardware(arguments.threads),
        "#### Speed over the faster peer's float32",
        ratio_table(["Model", "The peer, ms", "Our float32, ms", *SETTINGS], floats),
        "#### Speed over the faster peer on the quantized file",
        ratio_table(["Model", "The peer, ms", "Our 8-bit, ms", "8-bit"], bytes_),
        "#### 1 − cosine against ONNX Runtime's float32",
        table(["Model", *SETTINGS, "The quantized file"], distances),
        "#### The weights' memory, as a share of float32's",
        table(["Model", "float32, MB", "Default", *NARROW], memory),
    ]


def against_default(names, arguments):
    rows, slower = [], []
    for name in names or MODELS:
        model, inputs = obtain(name, MODELS)
        own = ours(model)
        take_turns(name, [*own.values()], dict(np.load(inputs)), arguments, rounds=12, starts=2)
        default, *others = own.values()
        gains = [contender.gain_over(default) for contender in others]
        distances = [contender.distance_from(default) for contender in others]
        rows.append((name, [f"{d:.0e}" if d else "0" for d in distances], gains))
        slower += [f"{name} at {p}" for p, gain in zip(NARROW, gains, strict=True) if gain.high < 1]
        terminal.note(f"{name}: {', '.join(map(ratio_cell, gains))} the default")
    header = ["Model", *(f"1 − cosine, {p}" for p in NARROW), *(f"Speed, {p}" for p in NARROW)]
    return [
        publishing.hardware(arguments.threads).partition(", against")[0] + ".",
        ratio_table(header, rows),
        f"Slower than the default beyond the interval: {', '.join(slower) or 'none'}.",
    ]


def on_text(_names, arguments):
    columns = []
    for title, precision in SETTINGS.items():
        with terminal.progress(f"Reading at {title}"):
            columns.append(dict(tasks.scores(threads=arguments.threads, precision=precision)))
    rows = [[score, *(f"{column[score]:.4f}" for column in columns)] for score in columns[0]]
    return [tasks.DESCRIPTION, table(["Score", *SETTINGS], rows)]


SUITES = {"precision": against_peers, "precision-text": on_text, "precision-all": against_default}


def publish(suite, text):
    page = publishing.DOCS / "precision.md"
    place = re.compile(rf"(<!-- {suite} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(place.sub(lambda found: f"{found[1]}{text}\n{found[2]}", page.read_text()))


def main(arguments):
    names = [name for name in arguments.names if name in MODELS]
    suites = [suite for suite in SUITES if suite in arguments.names]
    # Making a file takes both cores, so it is done before anything is timed.
    for name in names or (MODELS if "precision-all" in suites else ()):
        obtain(name, MODELS)
    for name in names or TRANSFORMERS if "precision" in suites else ():
        quantized(obtain(name, MODELS)[0])
    for suite in () if arguments.obtain else suites:
        text = "\n\n".join(SUITES[suite](names, arguments))
        print(text, end="\n\n", flush=True)
        if arguments.publish:
            publish(suite, text)
    return 0
