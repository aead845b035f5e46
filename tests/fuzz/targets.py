"""The libFuzzer targets: `targets.py NAME FOLDER MINUTES`, or `targets.py NAME FILE` to replay."""

import os
import shutil
import sys
import tempfile
import zlib
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["graphkiln._engine.kiln", "graphkiln.custom.schema"]):
    import graphkiln
    from graphkiln._engine import kiln
    from graphkiln.custom import schema

import onnx
import seeds
import trials
from mutations import Mutator

LONGEST = 16_000
HEADER_BYTES = kiln.HEADER.size + kiln.CHECKSUM.size
ENTRY_BYTES = kiln.NAME.size + kiln.EXTENT.size


class Onnx:
    """The reader, the shape rules, and whatever then runs."""

    def __init__(self, models):
        self.models = [model for model in models if len(model) < LONGEST // 2]

    def seeds(self):
        return self.models

    def mutate(self, data, most, seed):
        random = Random(seed)
        try:
            if random.random() < 0.4:
                model, donor = map(onnx.ModelProto.FromString, (data, random.choice(self.models)))
                return Mutator(model, random.random(), donor).mutate().SerializeToString()[:most]
        except Exception:  # protobuf is stricter than our reader
            pass
        return atheris.Mutate(data, most)

    @staticmethod
    def attempt(data):
        trials.exercise(data, optimize=zlib.crc32(data) % 2 == 1)


def _entries(data):
    """The position, name and extent of each entry of a .kiln file's table that lies inside it."""
    _, _, count, _, start, _ = kiln.HEADER.unpack_from(data)
    for at in range(start, len(data) - ENTRY_BYTES + 1, ENTRY_BYTES)[: min(count, 20)]:
        yield at, data[at : at + 8], kiln.Extent(*kiln.EXTENT.unpack_from(data, at + 8))


def _sealed(data):
    """With the right size and checksums, as a forger would write it."""
    data = bytearray(data.ljust(HEADER_BYTES, b"\0"))
    for at, _, (offset, length, _) in _entries(data):
        checksum = zlib.crc32(data[offset : offset + length])
        kiln.EXTENT.pack_into(data, at + 8, offset, length, checksum)
    _, version, count, _, start, _ = kiln.HEADER.unpack_from(data)
    checksum = zlib.crc32(data[start : start + count * ENTRY_BYTES])
    header = kiln.HEADER.pack(kiln.MAGIC, version, count, len(data), start, checksum)
    return header + kiln.CHECKSUM.pack(zlib.crc32(header)) + data[HEADER_BYTES:]


def _sections(data):
    return {name: data[at : at + length] for _, name, (at, length, _) in _entries(data)}


def _joined(body, sections):
    """A file of the tensors in `body`, and these sections after them."""
    table = b""
    for name, payload in sections.items():
        table += name + kiln.EXTENT.pack(len(body), len(payload), 0)
        body += payload
    header = kiln.HEADER.pack(kiln.MAGIC, kiln.VERSION, len(sections), 0, len(body), 0)
    return _sealed(header + body[len(header) :] + table)


class Kiln(Onnx):
    """The container, and the graph and plan inside it."""

    def seeds(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "seed.kiln")
            for number, model in enumerate(self.models):
                with trials.refusals_allowed():
                    loaded = graphkiln.load(model, threads=1)
                    # What has no fused node differs little from an ONNX file.
                    if "graphkiln." in str(loaded._core.operator_types()) or number % 20 == 0:
                        loaded.save(path)
                        data = path.read_bytes()
                        weights = kiln.EXTENT.iter_unpack(_sections(data)[b"weights\0"])
                        end = max((at + length for at, length, _ in weights), default=HEADER_BYTES)
                        yield _joined(data[:end], _sections(data))

    def mutate(self, data, most, seed):
        random = Random(seed)
        if len(data) < HEADER_BYTES or not (sections := _sections(data)) or random.random() < 0.25:
            data = atheris.Mutate(data, most)
            return (_sealed(data) if random.random() < 0.9 else data)[:most]
        name = random.choice([*sections, *[b"plan\0\0\0\0"] * 8, *[b"graph\0\0\0"] * 2])
        sections[name] = super().mutate(sections.get(name, b"")[:most], most, random.random())
        end = max(HEADER_BYTES, min(extent.offset for _, _, extent in _entries(data)))
        return _joined(data[:end], sections)[:most]

    @staticmethod
    def attempt(data):
        choice = zlib.crc32(data)
        trials.exercise(data, optimize=choice % 5 > 0, check_weights=choice % 7 == 0)


class Schema:
    mutate = None

    def __init__(self, models):
        pass

    def seeds(self):
        yield b"f(Tensor x) -> Tensor"
        yield b"onnx::Relu(Tensor x, Scalar? a=None) -> (Tensor y, Tensor)"
        yield b"n_(Tensor(a!) x, Tensor? m, Tensor(b!) y, float e=1e-5) -> (Tensor(a!), Tensor(b!))"
        yield b"a.b::c.d(SymInt k=-1, *, int[2] s=3, float[] w=[1, 2.], Tensor(s!) t) -> ()"
        yield b"g(Tensor x, bool b=True, str m='a', str n=\"b\", int[] i=[0x1]) -> Tensor z"

    @staticmethod
    def attempt(data):
        try:
            assert schema.parse(data.decode(errors="surrogateescape")).outputs
        except schema.SchemaError as error:
            assert str(error).endswith("^")


def fuzz(name, folder, minutes):
    target = TARGETS[name](seeds.read(folder / "seeds"))
    corpus, findings = folder / f"{name}-corpus", folder / "findings"
    trials.cap_memory()
    if not corpus.exists():
        draft = Path(tempfile.mkdtemp(dir=folder))
        for number, seed in enumerate(target.seeds()):
            (draft / str(number)).write_bytes(seed)
        shutil.move(draft, corpus)
    findings.mkdir(exist_ok=True)
    # libFuzzer's own timeout goes by the clock. Ours ends the process, and leaves this file.
    last = os.open(folder / f"{name}-last-input", os.O_WRONLY | os.O_CREAT)

    def attempt(data):
        os.ftruncate(last, os.pwrite(last, data, 0))
        trials.cap_time()
        target.attempt(data)

    flags = {
        "max_total_time": max(1, round(60 * minutes)),
        "max_len": 400 if name == "schema" else LONGEST,
        "timeout": 24 * 3600,
        "entropic": 0,  # Its bookkeeping would take nine tenths of the time.
        "detect_leaks": 0,
        "print_funcs": 0,
        "artifact_prefix": findings / f"{name}-",
    }
    words = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(words, attempt, **({"custom_mutator": target.mutate} if target.mutate else {}))
    atheris.Fuzz()


TARGETS = {"onnx": Onnx, "kiln": Kiln, "schema": Schema}

if __name__ == "__main__":
    os.environ["GRAPHKILN_CHECK_MEMORY"] = "1"
    kiln.plan_key = lambda: b"any build"  # so that a corpus outlasts a rebuild
    name, path, *minutes = sys.argv[1:]
    if minutes:
        fuzz(name, Path(path), float(*minutes))
    elif name == "schema":
        Schema.attempt(Path(path).read_bytes())
    else:
        for optimize in (False, True):
            trials.cap_time()
            trials.exercise(Path(path).read_bytes(), optimize)
