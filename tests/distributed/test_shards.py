"""How models are divided, which needs no MPI."""

import collections
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import networks
import numpy as np
import onnx
import pytest
from harness import parse

import graphkiln
from graphkiln import distributed
from graphkiln.distributed import shards


def exchanges(network, ranks):
    with shards.share(network()[0], "tensor", 0, ranks) as (graph, _):
        return collections.Counter(node.type for node in graph.nodes if node.type.startswith("All"))


@pytest.mark.parametrize("ranks", [2, 3])
def test_attention_and_mlp_take_one_all_reduce_each(ranks):
    assert exchanges(networks.decoder, ranks) == {"AllReduceSum": 2, "AllGather": 1}


def test_partial_sums_are_added_before_they_travel():
    assert exchanges(networks.parallel_branches, 2) == {"AllReduceSum": 1}


def test_caches_are_cut_between_key_heads():
    with shards.share(networks.decoder()[0], "tensor", 0, 2) as (_, plan):
        cuts = {name: cut[1:] for name, cut in (plan.cut_inputs | plan.cut_outputs).items()}
    caches = dict.fromkeys(["past_k", "past_v", "present_k", "present_v"], (1, (0, 2, 3)))
    assert cuts == caches | {"logits": (2, (0, 6, 11))}


@pytest.mark.parametrize("name", ["m.onnx", "w"])
def test_a_file_that_is_written_to_meanwhile_is_an_error(tmp_path, name):
    path, written = tmp_path / "m.onnx", tmp_path / name
    onnx.save(
        networks.decoder()[0], path, save_as_external_data=True, location="w", size_threshold=0
    )
    os.utime(written, (0, 0))
    with pytest.raises(graphkiln.ModelError, match="changed"), shards.share(path, "tensor", 0, 2):
        written.write_bytes(written.read_bytes())


def test_a_pipeline_is_cut_at_the_narrow_edge(tmp_path):
    text = """g (float[8, 4] x) => (y) {
        a = MatMul(x, w1)  b = MatMul(a, w2)  c = MatMul(b, w3)  y = MatMul(c, w4) }"""
    source = networks.build(text, w1=(4, 64), w2=(64, 4), w3=(4, 64), w4=(64, 4))
    assert distributed.shard(source, tmp_path, 2, "pipeline") == [(2048, 1, 128)] * 2


def test_the_command_prints_memory_and_traffic(command, tmp_path):
    onnx.save(networks.mlp()[0], tmp_path / "m.onnx")
    status, out, _ = command("shard", "m.onnx", "-n", 2, "-o", "set")
    # Of 7 hidden units, each with 4 + 1 + 3 weights, the ranks have 4 and 3. Both have the bias.
    rows = [line.split() for line in out.splitlines()[1:]]
    assert status == 0 and rows == [["0", "140", "1", "12"], ["1", "108", "1", "12"]]
    status, _, err = command("shard", "m.onnx", "-n", 2, "-o", "set")
    assert status == 1 and "not an empty folder" in err
    status, _, err = command("shard", "set/rank-0.onnx", "-n", 2, "-o", "again")
    assert status == 1 and "already divided" in err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "set"]


def test_a_share_does_not_run_outside_a_job(tmp_path):
    """In a process of its own, since another test makes this one a job."""
    onnx.save(networks.build("g (float[2] x) => (y) { y = AllReduceSum(x) }"), tmp_path / "m.onnx")
    words = [sys.executable, "-m", "graphkiln", "run", tmp_path / "m.onnx"]
    message = subprocess.run(words, capture_output=True, text=True).stderr
    assert "InputError" in message and "init_comm" in message


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"format": 2}, graphkiln.UnsupportedError),
        ({"ranks": 3}, graphkiln.ModelError),
        ({"ranks": "2", "cut_inputs": {}, "cut_outputs": {}}, graphkiln.ModelError),
        ({"strategy": "data"}, graphkiln.ModelError),
        ({"shares": ["one"]}, graphkiln.ModelError),
        ({"files": [{}]}, graphkiln.ModelError),
        ({"files": ["a", "b"]}, graphkiln.ModelError),
        ({"inputs": []}, graphkiln.ModelError),
        (
            {"cut_outputs": {"logits": {"name": "logits", "axis": 3, "bounds": [0, 6, 11]}}},
            graphkiln.ModelError,
        ),
    ],
)
def test_a_damaged_manifest_is_refused(tmp_path, change, error):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)
    manifest = tmp_path / shards.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(error, match=shards.MANIFEST):
        shards.read_plan(tmp_path)


def test_a_manifest_is_checked_against_its_seal(tmp_path):
    distributed.shard(networks.decoder()[0], tmp_path, 2)
    manifest = tmp_path / shards.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text())))
    assert shards.read_plan(tmp_path).cut_outputs["logits"].axis == 2
    manifest.write_text(manifest.read_text().replace('"axis": 2', '"axis": 1'))
    with pytest.raises(graphkiln.ModelError, match="does not match its seal"):
        shards.read_plan(tmp_path)


TRUNCATING = """
import mmap, os, sys
import graphkiln
from graphkiln.distributed import checksums, shards

model, victim, is_foreign = sys.argv[1:]
foreign = mmap.mmap(os.open(victim, os.O_RDONLY), 0, prot=mmap.PROT_READ)
try:
    with shards.share(model, "pipeline", 0, 1) as (graph, _):
        os.truncate(victim, 0)
        bytes(foreign) if is_foreign else checksums.of_graph(graph)
except graphkiln.ModelError as error:
    print(error)
"""


@pytest.mark.parametrize("name", ["m.onnx", "w"])
@pytest.mark.parametrize("is_foreign", ["", "yes"])
def test_truncation_meanwhile_is_an_error_and_other_bus_errors_pass(tmp_path, name, is_foreign):
    weights = np.ones((512, 512), np.float32)
    model = parse("g (float[1, 512] x) => (y) { y = MatMul(x, w) }", w=weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=name == "w", location="w")
    words = [sys.executable, "-c", TRUNCATING, tmp_path / "m.onnx", tmp_path / name, is_foreign]
    result = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert result.returncode == (-signal.SIGBUS if is_foreign else 0)
    assert is_foreign or "has been changed" in result.stdout
