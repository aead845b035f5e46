"""Jobs under the real mpiexec. The assertions of each rank are in ranks.py."""

from pathlib import Path

import networks
import numpy as np
import onnx
import pytest

import graphkiln

HERE = Path(__file__).parent
RANKS = HERE / "ranks.py"


@pytest.mark.parametrize("ranks", [2, 3])
def test_results_and_errors_are_those_of_one_process(mpiexec, ranks):
    assert mpiexec(ranks, RANKS, "healthy") == (0, "")


def test_collective_operators(mpiexec):
    assert mpiexec(3, RANKS, "operators") == (0, "")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("dies", "signal 9"),
        ("raises", "the caller's own bug"),
        ("exits", "rank 1 has left the job"),
        ("cannot_send", '"x" is missing'),
        ("sends_another_type", "8 bytes of float32, but rank 1 sent 8 of int32"),
        ("never_sends", "rank 1 has left the job"),
    ],
)
def test_a_lost_rank_ends_the_job(mpiexec, how, message):
    status, output = mpiexec(2, RANKS, "trouble", how)
    assert status != 0 and message in output


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_timeout_stops_every_rank_and_the_job_goes_on(mpiexec, ranks):
    assert mpiexec(ranks, HERE / "timeouts.py", "recoverable") == (0, "")


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("waits_in_recv", "passed its timeout"),
        ("waits_in_send", "passed its timeout"),
        ("never_returns", "stuck 0.1 s after its timeout"),
        ("is_interrupted", "KeyboardInterrupt took it out of step"),
    ],
)
def test_a_rank_that_cannot_get_back_in_step_ends_the_job(mpiexec, how, message):
    status, output = mpiexec(2, HERE / "timeouts.py", "fatal", how)
    assert status != 0 and message in output


def run_command(mpiexec, folder, feeds, *words):
    np.savez(folder / "in.npz", **feeds)
    status, output = mpiexec(
        2, "-m", "graphkiln", "run", *words, "--input", "in.npz", "-o", "out.npz"
    )
    assert status == 0 and output.count("Saved") == 1, output
    return np.load(folder / "out.npz")


def assert_close(actual, source, feeds):
    for name, expected in graphkiln.load(source).run(feeds).items():
        np.testing.assert_allclose(actual[name], expected, atol=1e-5, strict=True)


@pytest.mark.parametrize("strategy", ["tensor", "pipeline"])
def test_the_command_runs_a_model_and_its_shard_set(mpiexec, command, tmp_path, strategy):
    source, feeds = networks.decoder()
    onnx.save(source, tmp_path / "m.onnx")
    assert command("shard", "m.onnx", "-n", 2, "--parallel", strategy, "-o", "set").status == 0
    for words in (["m.onnx", "--parallel", strategy], ["set"]):
        assert_close(run_command(mpiexec, tmp_path, feeds, *words), source, feeds)


def test_a_stored_shard_set_of_format_1_still_runs(mpiexec, tmp_path):
    """`graphkiln shard` wrote it from networks.decoder(). Never write it again."""
    source, feeds = networks.decoder()
    assert_close(run_command(mpiexec, tmp_path, feeds, HERE / "format-1"), source, feeds)


def test_a_shard_set_needs_its_own_number_of_ranks(mpiexec):
    status, output = mpiexec(3, "-m", "graphkiln", "run", HERE / "format-1")
    assert status != 0 and "for 2 ranks" in output and "Traceback" not in output


def test_the_example(mpiexec, tmp_path):
    onnx.save(networks.mlp()[0], tmp_path / "m.onnx")
    status, output = mpiexec(2, HERE.parents[1] / "docs" / "examples" / "two_ranks.py", "m.onnx")
    assert (status, output) == (0, "y (1, 3)\n")
