import json
import shutil

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import fastadv
from fastadv.cli import main
from fastadv.errors import InputError
from fastadv.models.weights import read_tensors, save_tensors
from tests.helpers import SMALL_CNN, load_sample


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_npz):
    options = {"model": "mnist-d", "mean": [0.3], "std": [0.4], "eps": 0.05, "epochs": 3, "device": "cpu"}
    return fastadv.train("sads", data=small_npz, dropout_p=0.1, out=tmp_path_factory.mktemp("run"), **options)


def test_onnx_has_the_preprocessing_the_classes_and_no_dropout(run, capsys, tmp_path):
    assert main(["export", str(run.path), "--format", "onnx", "--out", "m.onnx", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["largest_error"] < 1e-4
    session = onnxruntime.InferenceSession("m.onnx")
    model = fastadv.load(run)
    for images in (torch.rand(size, 1, 14, 14) for size in (1, 7)):
        torch.testing.assert_close(torch.tensor(session.run(None, {"images": images.numpy()})[0]), model(images))
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == load_sample().classes
    assert "Dropout" not in {node.op_type for node in onnx.load("m.onnx").graph.node}
    assert b"fastadv/models" not in (tmp_path / "m.onnx").read_bytes()


def test_pt2_matches_the_model_and_never_overwrites(run):
    extra = {"classes": ""}
    program = torch.export.load(fastadv.export(run, "m.pt2").path, extra_files=extra)
    for images in (torch.rand(size, 1, 14, 14) for size in (1, 7)):
        torch.testing.assert_close(program.module()(images), fastadv.load(run)(images))
    assert json.loads(extra["classes"]) == load_sample().classes
    assert not any("dropout" in str(node.target) for node in program.graph.nodes)
    for out, options, message in (("m.pt2", {}, "exists"), ("m.onnx", {"format": "pt2"}, "is named as onnx")):
        with pytest.raises(InputError, match=message):
            fastadv.export(run, out, **options)


class ExportDependentModel(nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1)) + torch.compiler.is_exporting()


def test_an_export_that_differs_is_not_written(small_npz, tmp_path):
    run = fastadv.train("normal", model=ExportDependentModel(196, 10), data=small_npz, epochs=1, device="cpu")
    with pytest.raises(InputError, match="off by 1"):
        fastadv.export(run, "m.pt2", model=ExportDependentModel(196, 10))
    assert not (tmp_path / "m.pt2").exists()


def test_last_checkpoint_is_exported_when_it_differs_from_best(get_trained_run, tmp_path):
    run_directory = shutil.copytree(get_trained_run("normal").path, tmp_path / "run")
    state, metadata = read_tensors(run_directory / "last.safetensors")
    save_tensors(run_directory / "last.safetensors", {name: 0.5 * tensor for name, tensor in state.items()}, metadata)
    result = fastadv.export(run_directory, "last.pt2", model=SMALL_CNN, checkpoint="last")
    images = torch.rand(3, 1, 14, 14)
    expected = fastadv.load(run_directory, model=SMALL_CNN, checkpoint="last")(images)
    torch.testing.assert_close(torch.export.load(result.path).module()(images), expected)
