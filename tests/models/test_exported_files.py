"""Evaluation of .pt2 and .onnx files. The oracle is the module that each was exported from."""

import io
import runpy
import sys
import zipfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import onnx
import onnx2pytorch
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from PIL import Image
from torch import nn

import fastadv
from fastadv.errors import InputError
from fastadv.evaluation.api import open_task
from tests.helpers import build_tiny_cnn

OPTIONS = {"eps": 0.01, "attack": "pgd", "steps": 3, "device": "cpu"}


@pytest.fixture
def network():
    return build_tiny_cnn().eval()


@pytest.fixture
def data(network):
    images = torch.rand(13, 3, 8, 8)
    network[-1].bias.data -= network(images).mean(0).detach()
    return images, network(images).argmax(1)


def save_pt2(network, batch_size=2, dimension=None, path="model.pt2"):
    dynamic_shapes = None if dimension is None else ({0: dimension},)
    program = torch.export.export(network, (torch.rand(batch_size, 3, 8, 8),), dynamic_shapes=dynamic_shapes)
    torch.export.save(program, path)


def save_onnx(nodes, weights, input_shape, output_shape):
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, output_shape)],
        [numpy_helper.from_array(weight.numpy(), name) for name, weight in weights.items()],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), "model.onnx")


def save_linear_onnx(weight, input_shape, last_operator="Identity"):
    """`weight` has one row per input value, in the order of `input_shape`."""
    nodes = [
        helper.make_node("Flatten", ["x"], ["rows"]),
        helper.make_node("MatMul", ["rows", "weight"], ["scores"]),
        helper.make_node(last_operator, ["scores"], ["y"]),
    ]
    save_onnx(nodes, {"weight": weight}, input_shape, [input_shape[0], weight.shape[1]])


def assert_matches_module(path, network, data, **options):
    images = data[0].clone().requires_grad_()
    with open_task(None, data, path, None, OPTIONS | options) as task, torch.enable_grad():
        for batch in (images, images[:1]):
            logits = task.target.model(batch)
            expected = network(batch)
            torch.testing.assert_close(logits, expected)
            gradients = [torch.autograd.grad(output[:, 0].sum(), images)[0] for output in (logits, expected)]
            torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("batch_size", "dimension"),
    [(1, None), (5, None), (2, torch.export.Dim.DYNAMIC), (4, torch.export.Dim("batch", min=3, max=6))],
    ids=["one", "five", "dynamic", "bounded"],
)
def test_pt2_gives_logits_gradients_and_accuracy_of_its_module(network, data, batch_size, dimension):
    save_pt2(network, batch_size, dimension)
    assert_matches_module("model.pt2", network, data)
    expected = fastadv.evaluate(network, data, **OPTIONS).robust_accuracy
    assert 0 < expected < 1
    assert fastadv.evaluate(model="model.pt2", data=data, **OPTIONS).robust_accuracy == expected


class TokenModel(nn.Linear):
    """Like a ViT's class token, `torch.ones` fixes the batch size outside of a reshape."""

    def forward(self, images):
        return super().forward(torch.cat([images.view(len(images), -1), torch.ones(len(images), 1)], dim=1))


class ViewModel(nn.Linear):
    def forward(self, images):
        return super().forward(images.view(len(images), -1))


@pytest.mark.parametrize("path", ["model.pt2", "model.onnx"])
@pytest.mark.parametrize("is_rebatched", [True, False])
def test_fixed_batch_size_is_removed_only_where_outputs_match(data, path, is_rebatched):
    network = (ViewModel(192, 4) if is_rebatched else TokenModel(193, 4)).eval()
    if path == "model.pt2":
        save_pt2(network, batch_size=1)
    else:
        torch.onnx.export(network, (torch.rand(1, 3, 8, 8),), path, verbose=False)
    assert_matches_module(path, network, data)
    with open_task(None, data, path, None, OPTIONS) as task:
        assert task.target.model.network.signature.max_batch_size == (None if is_rebatched else 1)


def test_onnx_weight_behind_identity_is_converted(data):
    """The TorchScript exporter stores equal weights once, and links the others with Identity nodes."""
    layer = nn.Conv2d(3, 4, 8)
    nodes = [
        helper.make_node("Identity", ["shared"], ["bias"]),
        helper.make_node("Conv", ["x", "weight", "bias"], ["y"]),
    ]
    weights = {"weight": layer.weight, "shared": layer.bias}
    save_onnx(nodes, {name: weight.detach() for name, weight in weights.items()}, ["n", 3, 8, 8], ["n", 4, 1, 1])
    assert_matches_module("model.onnx", lambda images: layer(images).flatten(1), data)


@pytest.mark.parametrize("entry", ["data/sample_inputs/model.pt", "data/weights/model.pt", "data/aotinductor/m/m.so"])
def test_pt2_with_pickled_object_is_refused(network, data, entry, monkeypatch):
    save_pt2(network, path="plain.pt2")
    content = io.BytesIO()
    torch.save(Namespace(), content)
    with zipfile.ZipFile("plain.pt2") as source, zipfile.ZipFile("model.pt2", "w") as target:
        entries = {name: source.read(name) for name in source.namelist()} | {f"plain/{entry}": content.getvalue()}
        for name, entry_content in entries.items():
            target.writestr(name, entry_content)
    monkeypatch.setattr(torch.export, "load", lambda *_, **__: pytest.fail("The archive was loaded."))
    with pytest.raises(InputError, match=f"pickled objects.*{entry}"):
        fastadv.evaluate(model="model.pt2", data=data, **OPTIONS)


@pytest.mark.parametrize("input_shape", [["n", 3, 8, 8], [1, 3, 8, 8], [4, 8, 8, 3], ["n", 3, "h", "w"]], ids=str)
def test_onnx_input_signatures(data, input_shape):
    weight = torch.randn(192, 4) / 64

    def compute_logits(images):
        images = (images - 0.5) / 0.25
        return (images.permute(0, 2, 3, 1) if input_shape[3] == 3 else images).flatten(1) @ weight

    save_linear_onnx(weight, input_shape)
    assert_matches_module("model.onnx", compute_logits, data, mean=0.5, std=0.25, image_size=8)


@pytest.mark.parametrize("last_operator", ["Identity", "Softmax"])
def test_onnx_robust_accuracy_equals_closed_form(last_operator):
    direction = torch.randn(192)
    save_linear_onnx(torch.stack([-direction, direction], dim=1), ["n", 3, 8, 8], last_operator)
    images = 0.1 + 0.8 * torch.rand(40, 3, 8, 8)
    scores = images.flatten(1) @ direction
    expected = (scores.abs() > 0.02 * direction.abs().sum()).double().mean().item()
    assert 0 < expected < 1
    options = OPTIONS | {"eps": 0.02, "steps": 10}
    result = fastadv.evaluate(model="model.onnx", data=(images, (scores > 0).long()), **options)
    assert (result.clean_accuracy, result.robust_accuracy) == (1, pytest.approx(expected))


class FaultyConversion(onnx2pytorch.ConvertModel):
    def forward(self, images):
        return self.fault(super().forward(images))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda logits: 1.01 * logits, "differs from ONNX Runtime"),
        (lambda logits: logits[:1].expand_as(logits), "differs from ONNX Runtime"),
        (lambda logits: logits.detach(), "has no gradient"),
        (lambda logits: logits.view(7, 7), "fails after conversion"),
    ],
)
def test_faulty_conversion_is_refused(data, monkeypatch, fault, message):
    save_linear_onnx(torch.randn(192, 4), ["n", 3, 8, 8])
    monkeypatch.setattr(FaultyConversion, "fault", staticmethod(fault), raising=False)
    monkeypatch.setattr(onnx2pytorch, "ConvertModel", FaultyConversion)
    with pytest.raises(InputError, match=f"{message}.*overstate"):
        fastadv.evaluate(model="model.onnx", data=data, **OPTIONS)


def test_operator_without_conversion_is_refused(data):
    save_linear_onnx(torch.randn(192, 4), ["n", 3, 8, 8])
    model = onnx.load("model.onnx")
    model.graph.node[-1].CopyFrom(helper.make_node("QuickGelu", ["scores"], ["y"], domain="com.microsoft"))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, "model.onnx")
    with pytest.raises(InputError, match=r"Cannot convert.*QuickGelu.*overstate"):
        fastadv.evaluate(model="model.onnx", data=data, **OPTIONS)


def test_invalid_files_and_options_are_refused(data):
    save_linear_onnx(torch.randn(192, 4), ["n", 3, "h", "w"])
    Path("text.onnx").write_text("text")
    Path("text.pt2").write_text("text")
    for path, options, message in [
        ("absent.pt2", {}, "does not exist"),
        ("text.onnx", {}, "cannot load"),
        ("text.pt2", {}, "Cannot read"),
        ("model.onnx", {}, "--image-size"),
        ("model.onnx", {"pretrained": True}, "its own weights"),
    ]:
        with pytest.raises(InputError, match=message):
            fastadv.evaluate(model=path, data=data, **OPTIONS, **options)
    with pytest.raises(InputError, match="exported graph"):
        fastadv.train("sads", model="model.onnx", data=data)


def test_audit_example_gates_on_robust_accuracy(monkeypatch, capsys):
    for name, level in (("dark", 30), ("light", 220)):
        Path("data", name).mkdir(parents=True)
        for index in range(5):
            Image.fromarray(np.full((8, 8, 3), level + index, np.uint8)).save(f"data/{name}/{index}.png")
    network = nn.Sequential(nn.Flatten(), nn.Linear(192, 1))
    nn.init.constant_(network[1].weight, 4 / 192)
    nn.init.constant_(network[1].bias, -2)
    save_pt2(network, dimension=torch.export.Dim.DYNAMIC)
    run_audit = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "audit.py"))["main"]
    # Every image is more than 0.35 and less than 0.4 from the decision boundary.
    for eps, exit_status, expected in (("0.1", 0, "100.0% robust"), ("0.45", 1, " 0.0% robust")):
        monkeypatch.setattr(
            sys, "argv", ["audit.py", "model.pt2", "data", "--eps", eps, "--min-robust-accuracy", "0.6"]
        )
        assert run_audit() == exit_status
        assert expected in capsys.readouterr().out.replace("\n", " ")
