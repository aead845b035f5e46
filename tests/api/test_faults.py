"""A model under load, interruptions and process changes."""

import ctypes
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import soak
from harness import normal, parse

import graphkiln

ENDLESS = """g (int64 n, float[2] x) => (y) {
    y = Loop<body = b (int64 i, bool go, float[2] v) => (bool go, float[2] w) { %s }>(n, , x)
}"""


def network(seed=0):
    return parse(
        """g (float[n, 16, 20, 20] x) => (y) {
            c = Conv<pads = [1, 1, 1, 1]>(x, w)  r = Relu(c)  f = Flatten(r)
            p = MatMul(f, m)  y = Softmax(p)
        }""",
        w=normal(32, 16, 3, 3, seed=seed) / 12,
        m=normal(12800, 20, seed=seed) / 100,
    )


def result(model, batch=3):
    return model.run({"x": normal(batch, 16, 20, 20)})["y"]


def output_of(script):
    """Runs it in a process of its own, which a deadlock does not outlast."""
    words = [sys.executable, "-c", script]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output(words, env=env, text=True, timeout=120)


def test_eight_threads_on_several_models_agree_to_the_bit():
    models = [graphkiln.load(network(seed), threads=2) for seed in range(3)]
    jobs = [(model, batch) for model in models for batch in (1, 2, 5)]
    expected = [result(*job) for job in jobs]
    with ThreadPoolExecutor(8) as pool:
        for actual, wanted in zip(
            pool.map(lambda j: result(*j), jobs * 20), expected * 20, strict=True
        ):
            np.testing.assert_array_equal(actual, wanted)


@pytest.mark.parametrize("body", ["w = Neg(v)", "w = Identity(v)"])
def test_a_timeout_stops_an_endless_loop_and_the_model_goes_on(body):
    model, x = graphkiln.load(parse(ENDLESS % body)), normal(2)
    with pytest.raises(graphkiln.ResourceError, match=r"Loop .* timeout of 0\.05 s"):
        model.run({"n": np.int64(2**62), "x": x}, timeout=0.05)
    np.testing.assert_array_equal(model.run({"n": np.int64(2), "x": x}, timeout=600)["y"], x)


def test_a_session_keeps_its_state_through_a_timeout():
    session, x = graphkiln.load(parse(ENDLESS % "w = Neg(v)")).session({"y": "x"}), normal(2)
    session.run({"n": 1, "x": x}, timeout=600)
    with pytest.raises(graphkiln.ResourceError, match="timeout"):
        session.run({"n": 2**62}, timeout=0.05)
    np.testing.assert_array_equal(session.state["x"], -x)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1"])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(graphkiln.InputError, match="timeout must be"):
        graphkiln.load(network()).run({}, timeout=timeout)


def test_ctrl_c_stops_an_endless_loop_and_the_model_goes_on():
    model, x = graphkiln.load(parse(ENDLESS % "w = Neg(v)")), normal(2)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        model.run({"n": np.int64(2**62), "x": x}, timeout=60)
    np.testing.assert_array_equal(model.run({"n": np.int64(1), "x": x})["y"], -x)


def test_a_signal_handler_may_read_the_session_that_it_interrupts_but_not_run_it():
    script = f"""if True:
        import signal, graphkiln, harness
        session = graphkiln.load(harness.parse({ENDLESS % "w = Neg(v)"!r})).session(dict(y="x"))
        session.run(dict(n=1, x=[1, 2]))
        def handler(*_):
            print(session.state["x"])
            session.run(dict(n=1))
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            session.run(dict(n=2**62))
        except graphkiln.InputError as error:
            print(error)
        session.run(dict(n=1))
        print(session.state["x"])"""
    assert output_of(script) == "[-1. -2.]\nthe session is in the middle of a run\n[1. 2.]\n"


def test_a_signal_handler_may_export_the_model_whose_export_it_interrupts():
    script = """if True:
        import signal, graphkiln, graphkiln.custom, harness
        (own := graphkiln.custom.define("f(Tensor x) -> Tensor")).kernel(lambda x, out: None)
        @own.shape_rule
        def rule(x):
            signal.raise_signal(signal.SIGUSR1)
            return graphkiln.custom.Spec(x.dtype, x.shape)
        def handler(*_):
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            print(model.to_onnx().graph.node[0].op_type)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        model = graphkiln.load(harness.parse("g (float x) => (y) { y = custom.f(x) }"))
        signal.signal(signal.SIGUSR1, handler)
        print(model.to_onnx().graph.node[0].op_type)"""
    assert output_of(script) == "f\nf\n"


def test_a_run_goes_on_while_another_thread_holds_the_gil_for_long():
    model, x, done = graphkiln.load(parse(ENDLESS % "w = Neg(v)")), normal(2), threading.Event()

    def hold():
        while not done.is_set():
            ctypes.PyDLL(None).usleep(120_000)

    (thread := threading.Thread(target=hold)).start()
    try:
        y = model.run({"n": np.int64(200_001), "x": x}, timeout=120)["y"]
    finally:
        done.set()
        thread.join()
    np.testing.assert_array_equal(y, -x)


def test_the_model_goes_on_after_a_failed_allocation():
    model = graphkiln.load(parse("g (float x, int64[1] n) => (y) { y = Expand(x, n) }"))
    with pytest.raises(graphkiln.ResourceError):
        model.run({"x": np.float32(1), "n": np.int64([2**50])})
    assert model.run({"x": np.float32(1), "n": np.int64([3])})["y"].tolist() == [1, 1, 1]


def send_result(model, pipe):
    pipe.send(result(model))


@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_work_continues_in_a_child_process(method):
    model = graphkiln.load(network(), threads=2)
    expected = result(model)
    context = multiprocessing.get_context(method)
    ours, theirs = context.Pipe()
    child = context.Process(target=send_result, args=(model, theirs), daemon=True)
    child.start()
    assert ours.poll(60)
    np.testing.assert_array_equal(ours.recv(), expected)
    child.join()


def test_a_child_forked_at_any_moment_loads_and_runs():
    script = """if True:
        import os, signal, sys, threading, graphkiln, numpy
        from harness import parse
        text = "g (float[N] x, float[M] past) => (y, z) { y = Neg(x) z = Concat<axis=0>(past, x) }"
        source = parse(text).SerializeToString()
        model = graphkiln.load(source)
        def feeds(n):
            return {"x": numpy.ones(n, "f"), "past": numpy.ones(1, "f")}
        def work(step):
            while True:
                step()
        for step in (
            lambda: model.run(feeds(1)),
            lambda: model.run(feeds(2), outputs=["y"]),
            lambda: (model.session({"z": "past"}), model.trim(), graphkiln.load(source)),
        ):
            threading.Thread(target=work, args=[step], daemon=True).start()
        sys.setswitchinterval(1e-5)
        for _ in range(400):
            if (child := os.fork()) == 0:
                signal.alarm(20)
                results = [m.run(feeds(3), outputs=["y"]) for m in (model, graphkiln.load(source))]
                results += model.run(feeds(3)), model.session({"z": "past"}).run(feeds(3))
                os._exit(any(result["y"].tolist() != [-1] * 3 for result in results))
            assert os.waitpid(child, 0)[1] == 0
        print("done")
    """
    assert output_of(script) == "done\n"


def test_a_child_is_told_that_a_session_was_in_the_middle_of_a_run():
    script = """if True:
        import os, signal, threading, graphkiln, numpy
        from graphkiln import custom
        from harness import parse
        inside, forked = threading.Event(), threading.Event()
        wait = custom.define("test::wait(Tensor x) -> Tensor")
        wait.shape_rule(lambda x: custom.Spec(x.dtype, x.shape))
        @wait.kernel
        def _(x, out):
            inside.set()
            forked.wait()
            out[...] = x + 1
        model = parse("g (float[1] x) => (float[1] y) { y = test.wait(x) }")
        session = graphkiln.load(model).session({"y": "x"})
        threading.Thread(target=session.run, args=[{}]).start()
        inside.wait()
        child = os.fork()
        forked.set()
        if child == 0:
            signal.alarm(20)
            try:
                session.run({})
            except graphkiln.InputError as error:
                print(error)
            session.reset()
            session.run({})
            print(session.state["x"], flush=True)
            os._exit(0)
        os.waitpid(child, 0)
    """
    assert output_of(script).splitlines() == [
        "the process forked while another thread ran this session; call reset() to start over",
        "[1.]",
    ]


def test_a_pickle_names_what_those_of_the_first_release_name():
    text = pickle.dumps(graphkiln.load(network()), protocol=0)
    assert re.findall(rb"c(graphkiln[\w.]*)\n(\w+)\n", text) == [(b"graphkiln.loading", b"load")]


def test_a_pickled_model_keeps_its_memory_limit():
    model = pickle.loads(pickle.dumps(graphkiln.load(network(), memory_limit=20_000_000)))
    with pytest.raises(graphkiln.ResourceError):
        result(model, 600)


def test_a_pickled_model_keeps_its_rules_off():
    model = graphkiln.load(
        parse("g (float x) => (y) { t = Identity(x) y = Neg(t) }"), disable="identity"
    )
    assert len(pickle.loads(pickle.dumps(model)).to_onnx().graph.node) == 2


def test_an_idle_model_uses_no_cpu(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    script = """if True:
        import os, sys, time, graphkiln, numpy
        before = os.listdir("/proc/self/task")
        model = graphkiln.load(sys.argv[1], threads=4)
        model.run({"x": numpy.zeros((8, 16, 20, 20), "f")})
        workers = set(os.listdir("/proc/self/task")) - set(before)
        def activity():
            lines = (line for task in workers for line in open(f"/proc/self/task/{task}/status"))
            return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]
        # A worker that spins is running, and one that polls goes on switching.
        while True:
            seen = activity()
            time.sleep(0.2)
            if activity() == seen and "running" not in str(seen):
                sys.exit(len(workers) != 3)"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "m.onnx"], check=True, timeout=120)


def test_one_round_of_the_soak(tmp_path):
    with soak.Soak(tmp_path, models=2) as trial:
        trial.round(seconds=0)
    assert trial.counts.total() == soak.THREADS * len(trial.actions)


def test_a_session_starts_while_another_thread_drops_python_kernels():
    script = """if True:
        import threading, graphkiln, graphkiln.custom, harness
        graphkiln.custom.define("f_(Tensor(a!) x) -> ()").kernel(lambda x: None)
        model = graphkiln.load(harness.parse("g (float x) => (y) { y = custom.f_(x) }"))
        def trim():
            for _ in range(30):
                model.session({"y": "x"}).run({})
                model.trim()
        (thread := threading.Thread(target=trim)).start()
        while thread.is_alive():
            model.session({"y": "x"})"""
    assert output_of(script) == ""


def test_exit_is_clean_while_other_threads_run(tmp_path):
    onnx.save(network(), tmp_path / "m.onnx")
    onnx.save(parse("g (float[?] x) => (y) { y = custom.nap_(x) }"), tmp_path / "own.onnx")
    script = """if True:
        import atexit, threading, time
        # An exit function that is older than the import can still wait for another thread's run.
        atexit.register(lambda: (asked.set(), last.join()))
        import graphkiln.custom, numpy
        graphkiln.custom.define("nap_(Tensor(a!) x) -> ()").kernel(lambda: time.sleep(0.001))
        model, own = graphkiln.load("m.onnx", threads=2), graphkiln.load("own.onnx")
        x = numpy.zeros((2, 16, 20, 20), "f")
        jobs = [
            lambda: model.run({"x": x}),
            lambda: model.run({"x": x[::-1]}),
            lambda: own.run({"x": [1]}),
            lambda: graphkiln.load("own.onnx").run({"x": [1]}),
        ]
        began, asked = threading.Barrier(len(jobs) + 1), threading.Event()
        def work(job):
            began.wait()
            while True:
                job()
        for job in jobs:
            threading.Thread(target=work, args=[job], daemon=True).start()
        last = threading.Thread(target=lambda: asked.wait() and print(*jobs[2]()), daemon=True)
        last.start()
        began.wait()
        model.run({"x": numpy.zeros((50, 16, 20, 20), "f")})"""
    words = [sys.executable, "-c", script]
    ended = subprocess.run(words, cwd=tmp_path, capture_output=True, timeout=120)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, b"y\n", b"")
