"""A pytest plugin that sends every optimized run to another build of the core."""

import io
import math
import shlex
import subprocess

import numpy as np
import onnx
import pytest

import graphkiln


def pytest_addoption(parser):
    parser.addoption("--runner", required=True, help="the command that starts runner.cpp")


def read_elements(reply, dtype, count):
    if dtype != "string":
        return np.frombuffer(reply.read(count * np.dtype(dtype).itemsize), dtype)
    texts = (b"".join(iter(lambda: reply.read(1), b"\0")).decode() for _ in range(count))
    return np.array(list(texts), object)


def run_elsewhere(command, model, feeds):
    fed = onnx.ModelProto()
    fed.CopyFrom(model)
    fed.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in feeds.items())
    result = subprocess.run(command, input=fed.SerializeToString(), capture_output=True)
    if result.returncode == 1:
        raise graphkiln.InputError(result.stderr.decode())
    result.check_returncode()
    reply = io.BytesIO(result.stdout)
    for output in model.graph.output:
        name, *sizes = reply.readline().decode().split()
        shape = tuple(map(int, sizes))
        yield output.name, read_elements(reply, name, math.prod(shape)).reshape(shape)


@pytest.fixture(autouse=True)
def emulated(request, monkeypatch):
    runner, native_load = shlex.split(request.config.getoption("runner")), graphkiln.load

    def load(model, optimize=True, **options):
        loaded = native_load(model, optimize=optimize, **options)
        if optimize:
            command = [*runner, str(options.get("threads") or 2)]
            if precision := options.get("precision"):
                command.append(precision)
            loaded.run = lambda feeds: dict(run_elsewhere(command, model, feeds))
        return loaded

    monkeypatch.setattr(graphkiln, "load", load)
