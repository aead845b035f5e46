"""`load` takes what `torch.onnx.export` returns."""

import pickle
import re
import tempfile
from pathlib import Path

import pytest

import graphkiln
from graphkiln._engine import sources

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(30, 50), torch.nn.GELU()).eval().requires_grad_(False)
    names = {"input_names": ["x"], "output_names": ["y"]}
    return net, torch.onnx.export(net, torch.ones(2, 30), dynamic_shapes=[{0: "batch"}], **names)


@pytest.mark.parametrize("is_large", [False, True])
def test_an_export_loads_and_leaves_no_file(exported, is_large, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    if is_large:
        monkeypatch.setattr(sources, "_MOST_INLINE_BYTES", 0)
    net, program = exported
    model, x = graphkiln.load(program), torch.randn(5, 30)
    assert model.inputs["x"].shape == ("batch", 30) and not [*tmp_path.iterdir()]
    for each in (model, pickle.loads(pickle.dumps(model)), graphkiln.load(program)):
        torch.testing.assert_close(torch.from_numpy(each.run({"x": x})["y"]), net(x))


def test_other_objects_of_pytorch_are_told_the_way(exported, tmp_path):
    net, program = exported
    torch.save(net, tmp_path / "net.pt")
    torch.save(net, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.export.save(program.exported_program, tmp_path / "net.pt2")
    for source in (net, program.exported_program, *tmp_path.iterdir()):
        with pytest.raises(graphkiln.Error, match=r"the result of torch\.onnx\.export"):
            graphkiln.load(source)


def test_the_manual_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "pytorch.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), names := {})
    assert names["y"].shape == (3, 16) and graphkiln.load("net.kiln").inputs.keys() == {"x"}
