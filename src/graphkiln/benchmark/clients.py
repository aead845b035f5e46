"""A worker that serves one loaded model to several client threads at once."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from graphkiln.benchmark.worker import Feeds, serve

# Makes a client's call, which gives the outputs in the graph's order.
Connect = Callable[[], Callable[[Feeds], list[Any]]]


def _graphkiln(path: str, threads: int) -> Connect:
    import graphkiln

    model = graphkiln.load(path, threads=threads)
    return lambda: lambda feeds: list(model.run(feeds).values())


def _onnxruntime(path: str, threads: int, spins: bool = True) -> Connect:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spins)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: lambda feeds: session.run(None, feeds)


def _openvino(path: str, threads: int, streams: int | None = None) -> Connect:
    """Without `streams`, its throughput hint chooses them."""
    import openvino

    settings = {
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # Otherwise it may take fewer threads than the others.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    mode = {"NUM_STREAMS": str(streams)} if streams else {"PERFORMANCE_HINT": "THROUGHPUT"}
    model = openvino.Core().compile_model(path, "CPU", settings | mode)

    def connect() -> Callable[[Feeds], list[Any]]:
        request = model.create_infer_request()

        def call(feeds: Feeds) -> list[Any]:
            request.start_async(feeds, share_inputs=True)  # This queues it for a free stream.
            request.wait()
            return [tensor.data.copy() for tensor in request.output_tensors]

        return call

    return connect


_ENGINES: dict[str, Callable[..., Connect]] = {
    "graphkiln": _graphkiln,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


class Server:
    """Each method is a request."""

    def start(self, engine: str, feeds: Feeds, options: dict[str, Any]) -> None:
        self.connect, self.feeds = _ENGINES[engine](**options), feeds
        # Two threads that make their first calls at once can deadlock in OpenVINO's bindings.
        self.connect()(feeds)

    def admit(self, clients: int) -> None:
        self.calls = [self.connect() for _ in range(clients)]
        self.pool = ThreadPoolExecutor(clients)

    def turn(self, requests: int) -> tuple[float, list[float], list[list[Any]]]:
        """Each client sends a request as soon as its last is answered, until all are sent.

        Returns the time for all, the time of each, and each client's last outputs.
        """
        clock, clients = time.perf_counter, len(self.calls)
        tickets, began, latencies = itertools.count(clients), [], []
        gate = threading.Barrier(clients, lambda: began.append(clock()))

        def client(call: Callable[[Feeds], list[Any]]) -> list[Any]:
            gate.wait()
            sent = began[0]  # A client that has to wait for a core is waiting for its answer.
            while True:
                outputs = call(self.feeds)
                latencies.append((now := clock()) - sent)
                sent = now
                if next(tickets) >= requests:
                    return outputs

        outputs = list(self.pool.map(client, self.calls))
        return clock() - began[0], latencies, outputs


if __name__ == "__main__":
    serve(Server())
