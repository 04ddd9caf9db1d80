"""Evaluation of hub models. The oracle is each hub's own preprocessing and forward pass."""

import json
from pathlib import Path

import pytest
import timm
import torch
import torchvision
from PIL import Image
from timm.models import _builder
from torch import nn

import fastadv
from fastadv.cli import main
from fastadv.errors import InputError
from fastadv.evaluation.api import open_task
from fastadv.models.factory import build_model
from tests.helpers import make_smooth_image

OPTIONS = {"eps": 1 / 255, "attack": "fgsm", "device": "cpu"}
CLASS_MAP = "ants=310,bees=309"


@pytest.fixture(autouse=True)
def _write_images():
    sizes = {"ants": [(301, 450), (500, 333)], "bees": [(260, 260), (375, 503)]}
    for name, class_sizes in sizes.items():
        Path("data", name).mkdir(parents=True)
        for index, size in enumerate(class_sizes):
            make_smooth_image(sum(size), *size).save(f"data/{name}/{index}.jpg")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def compute_logits(name, **options):
    """Return the logits that evaluation sees, and the image of each row."""
    with open_task(None, "data", name, None, OPTIONS | options) as task, torch.no_grad():
        images = [Image.open(path).convert("RGB") for path in task.data.paths]
        pixels = task.data.to_batch().images
        assert torch.equal(pixels, torch.stack([task.target.model.preprocess(image) for image in images]))
        return task.target.model(pixels), images


def compute_timm_logits(architecture, images):
    network = timm.create_model(architecture, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network(torch.stack([transform(image) for image in images]))


def compute_transformers_logits(transformers, name, images, backend="pil"):
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend=backend)
    network = transformers.AutoModelForImageClassification.from_pretrained(name)
    return network(**processor(images, return_tensors="pt")).logits


@pytest.fixture
def tiny_timm_name(monkeypatch):
    state = timm.create_model("test_resnet", zero_init_last=False).state_dict()
    monkeypatch.setattr(_builder, "load_state_dict_from_hf", lambda *_, **__: dict(state))
    return "timm:test_resnet"


def test_timm_logits_equal_its_own_pipeline(tiny_timm_name):
    logits, images = compute_logits(tiny_timm_name, pretrained=True, class_map=CLASS_MAP)
    torch.testing.assert_close(logits, compute_timm_logits("test_resnet", images))


def test_torchvision_logits_equal_its_own_pipeline(monkeypatch):
    network = torchvision.models.squeezenet1_1().eval()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: network.state_dict())
    logits, images = compute_logits("torchvision:squeezenet1_1", pretrained=True, class_map=CLASS_MAP)
    transform = torchvision.models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    torch.testing.assert_close(logits, network(torch.stack([transform(image) for image in images])))


def test_small_images_are_attacked_at_their_own_size(tiny_timm_name):
    options = OPTIONS | {"model": tiny_timm_name, "pretrained": True}
    result = fastadv.evaluate(data=(torch.rand(2, 1, 8, 8), torch.tensor([3, 700])), **options)
    assert result.image_size == [8, 8]
    assert any("enlarged to 160x160" in note for note in result.notes)


def test_invalid_pretrained_options_are_refused(tiny_timm_name):
    for options, message in [
        ({}, "'ants'.*--class-map"),
        ({"mean": 0.5}, "its own normalization"),
        ({"weights": "file.pt"}, "not both"),
        ({"model": "resnet18"}, "goes with"),
        ({"model": nn.Flatten()}, "takes a name"),
        ({"model": "timm:vit_small_patch14_dinov2"}, "no classification head"),
        ({"class_map": CLASS_MAP, "loader": "dali"}, "DALI cannot"),
    ]:
        with pytest.raises(InputError, match=message):
            fastadv.evaluate(**OPTIONS | {"model": tiny_timm_name, "data": "data", "pretrained": True} | options)


def save_tiny_vit(transformers, model_class_name="ViTForImageClassification"):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=32, id2label={0: "bees", 1: "wasps", 2: "ants"}, **sizes)
    network = getattr(transformers, model_class_name)(config)
    network.save_pretrained("tiny")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("tiny")
    return network


def test_transformers_vit_matches_its_pipeline_and_class_names(transformers):
    save_tiny_vit(transformers)
    logits, images = compute_logits("hf:tiny")
    torch.testing.assert_close(logits, compute_transformers_logits(transformers, "tiny", images))
    with open_task(None, "data", "hf:tiny", None, OPTIONS) as task:
        labels = {
            Path(path).parent.name: int(label) for path, label in zip(task.data.paths, task.data.labels, strict=True)
        }
    assert labels == {"bees": 0, "ants": 2}


def test_transformers_resnet_matches_its_pipeline(transformers):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], num_labels=2)
    transformers.ResNetForImageClassification(config).save_pretrained("tiny")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 40}, crop_pct=0.85).save_pretrained("tiny")
    logits, images = compute_logits("hf:tiny", pretrained=True)
    torch.testing.assert_close(logits, compute_transformers_logits(transformers, "tiny", images))


def test_transformers_model_without_head_or_with_other_preprocessing_is_refused(transformers):
    save_tiny_vit(transformers, "ViTModel")
    with pytest.raises(InputError, match=r"no trained values for classifier\.bias"):
        compute_logits("hf:tiny")
    save_tiny_vit(transformers)
    transformers.MobileViTImageProcessor(size={"shortest_edge": 36}, crop_size=32).save_pretrained("tiny")
    with pytest.raises(InputError, match="does more than resize"):
        compute_logits("hf:tiny")


def test_transformers_backbone_is_kept_under_a_new_head(transformers):
    source = save_tiny_vit(transformers)
    network = build_model("hf:tiny", (3, 32, 32), 5, pretrained=True)
    torch.testing.assert_close(network.base_model.state_dict(), source.base_model.state_dict())
    assert network(torch.rand(1, 3, 32, 32)).logits.shape == (1, 5)


@pytest.mark.slow
def test_transformers_model_fine_tunes_and_reloads(transformers):
    save_tiny_vit(transformers)
    data = torch.rand(40, 3, 32, 32), torch.arange(40) % 2
    run = fastadv.train("fgsm", model="hf:tiny", pretrained=True, data=data, eps=0.01, epochs=1, device="cpu")
    assert fastadv.load(run)(data[0]).shape == (40, 2)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["timm:resnet18.a1_in1k", "hf:microsoft/resnet-50", "hf:google/vit-base-patch16-224"])
def test_real_model_matches_its_pipeline_and_is_attacked(name, capsys):
    hub, _, architecture = name.partition(":")
    logits, images = compute_logits(name, pretrained=True, class_map=CLASS_MAP)
    with torch.no_grad():
        if hub == "timm":
            expected = compute_timm_logits(architecture, images)
        else:
            expected = compute_transformers_logits(pytest.importorskip("transformers"), architecture, images)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)

    # Each image is labeled with the model's own prediction, which an attack must then change.
    labels = expected.argmax(1).tolist()
    for index, image in enumerate(images[:2]):
        Path("labeled", f"class{index}").mkdir(parents=True)
        image.save(f"labeled/class{index}/image.png")
    flags = [
        "--class-map",
        f"class0={labels[0]},class1={labels[1]}",
        "--eps",
        "4/255",
        "--attack",
        "pgd",
        "--steps",
        "5",
    ]
    assert main(["eval", "--model", name, "--pretrained", "--data", "labeled", "--json", *flags]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["clean_accuracy"], result["robust_accuracy"], result["image_size"]) == (1, 0, [224, 224])
