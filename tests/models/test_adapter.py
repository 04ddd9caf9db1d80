import copy
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import normalize

from fastadv.errors import InputError
from fastadv.instrumentation.model_analysis import require_logits
from fastadv.instrumentation.module_state import preserve_module_state, set_training_mode
from fastadv.models.adapter import adapt_model, copy_model
from fastadv.models.function_module import to_module
from fastadv.models.preprocessing import NormalizedModel
from tests.helpers import make_classifier
from tests.models.model_forms import CLASS_COUNT, FORMS, SHAPE, Wrapper, build_network, make_form


@pytest.fixture
def images():
    """With the strides of a loader's batch, which for one channel are also those of channels_last."""
    return torch.rand(7, 8, 8, 1).permute(0, 3, 1, 2)


@pytest.mark.parametrize("form", FORMS)
def test_adapter_preserves_logits_and_gradient_direction(form, images):
    network = build_network()
    adapter = adapt_model(make_form(form, network), images, for_training=True)
    original = images.clone()
    for training in (False, True):
        for batch in (images, images[:1]):
            results = [
                make_classifier(model).compute_input_gradient(batch, lambda logits: logits[:, 0], training=training)
                for model in (adapter, network)
            ]
            torch.testing.assert_close(*(result.logits for result in results))
            torch.testing.assert_close(*(normalize(result.gradient.flatten(1)) for result in results))
    assert torch.equal(images, original)


def test_adapter_adds_no_operator_to_ordinary_network(images):
    network = build_network()
    graphs = [make_fx(model)(images).graph for model in (adapt_model(network, images), network)]
    actual, expected = ([node.target for node in graph.nodes] for graph in graphs)
    assert actual == expected


def test_normalized_model_keeps_network_and_state_dict_keys():
    network = make_form("in-place input", build_network())
    model = NormalizedModel(network, SHAPE, "abcd", mean=[0.5])
    assert model.network is network
    assert list(model.state_dict()) == [f"network.{name}" for name in network.state_dict()]


@pytest.mark.parametrize("variant", ["logit", "squeezed logit", "sigmoid", "expit"])
def test_single_output_becomes_two_class_logits(variant, images):
    network = build_network(1)
    model = {
        "logit": lambda: network,
        "squeezed logit": lambda: make_form("squeezed logits", network),
        "sigmoid": lambda: nn.Sequential(network, nn.Sigmoid()),
        "expit": lambda: lambda batch: torch.special.expit(network(batch.sigmoid().logit())),
    }[variant]()
    adapter = adapt_model(model, images)
    for batch in (images, images[:1]):
        probabilities = network(batch).sigmoid()
        torch.testing.assert_close(adapter(batch).softmax(1), torch.cat([1 - probabilities, probabilities], dim=1))


def test_saturated_sigmoid_keeps_its_logit(images):
    network = build_network(1)
    nn.init.constant_(network[-1].bias, 50)
    torch.testing.assert_close(
        adapt_model(nn.Sequential(network, nn.Sigmoid()), images)(images)[:, 1:], network(images)
    )


def test_ambiguous_outputs_need_class_count(images):
    network = build_network()

    def return_unrelated_outputs(batch):
        return batch.flatten(1), network(batch).detach()

    with pytest.raises(InputError, match=r"\[4, 64\] columns"):
        adapt_model(return_unrelated_outputs, images)
    assert torch.equal(NormalizedModel(return_unrelated_outputs, SHAPE, "abcd")(images), network(images))


def test_single_output_is_rejected_if_it_cannot_be_probed(images):
    def compute_probability(batch):
        return torch.sigmoid(batch[:, 0, 0, 0], out=torch.empty(len(batch)))

    with pytest.raises(InputError, match="Cannot identify the model's logits"):
        require_logits(adapt_model(compute_probability, images), images, 2)


def test_feature_maps_are_not_taken_for_logits(images):
    with pytest.raises(InputError, match=r"returns shape \(2, 4, 6, 6\)"):
        require_logits(adapt_model(nn.Conv2d(1, 4, 3), images), images, CLASS_COUNT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_weights_are_evaluated_unchanged_and_trained_in_fp32(dtype, images):
    network = build_network().to(dtype)
    assert torch.equal(
        adapt_model(network, images)(images), network(images.to(dtype, memory_format=torch.contiguous_format)).float()
    )
    expected = copy.deepcopy(network).float()(images)
    assert torch.equal(adapt_model(network, images, for_training=True)(images), expected)


def test_network_that_casts_its_input_keeps_half_weights(images):
    model = Wrapper(build_network().half(), lambda wrapper, network, batch: network(batch.half()))
    assert torch.equal(adapt_model(model, images, for_training=True)(images), model(images))
    assert model.inner[0].weight.dtype == torch.float16


def test_input_gradient_of_fp16_weights_does_not_underflow(images):
    network = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).half()
    classifier = make_classifier(adapt_model(network, images))
    gradient = classifier.compute_input_gradient(images, lambda logits: 1e-9 * logits[:, 0]).gradient
    torch.testing.assert_close(1e9 * gradient.flatten(1), network[1].weight[:1].float().expand(7, -1))


@pytest.mark.parametrize(
    ("eval_path", "expected_modes"),
    [("inner.1", [False, True]), ("inner", [True, True]), ("", [True, True])],
)
def test_layers_stay_in_eval_mode_unless_all_are(eval_path, expected_modes, images):
    network = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(128, 4))
    model = make_form("tuple", network)
    model.get_submodule(eval_path).eval()
    adapter = copy_model(adapt_model(model, images, for_training=True))
    with set_training_mode(adapter, True):
        adapter(images)
    assert [bool(layer.num_batches_tracked) for layer in adapter.network.inner[1:3]] == expected_modes


@pytest.mark.parametrize("form", FORMS)
def test_copy_has_independent_weights(form, images):
    adapter = adapt_model(make_form(form, build_network()), images, for_training=True)
    expected = adapter(images)
    duplicate = copy_model(adapter).eval()
    torch.testing.assert_close(duplicate(images), expected)
    for weight in duplicate.parameters():
        nn.init.zeros_(weight)
    assert not duplicate(images).any()
    torch.testing.assert_close(adapter(images), expected)


@pytest.mark.parametrize(("model", "message"), [(3, "not a int"), (nn.Flatten, "Pass an instance")])
def test_to_module_rejects_non_models(model, message):
    with pytest.raises(InputError, match=message):
        to_module(model)


BATCH_DEPENDENT_LAYERS = [
    nn.BatchNorm2d(1, track_running_stats=False),
    lambda batch: batch / batch.max(),
    lambda batch: batch - batch.mean(),
    lambda batch: nn.functional.dropout(batch - batch.mean(0)),
]


@pytest.mark.parametrize("layer", BATCH_DEPENDENT_LAYERS)
def test_batch_dependent_model_is_rejected(layer, images):
    network = build_network()
    with pytest.raises(InputError, match="depends on the other images in its batch"):
        require_logits(adapt_model(lambda batch: network(layer(batch)), images), images, CLASS_COUNT)


@pytest.mark.parametrize("source", ["torch", "python", "private generator", "buffer"])
def test_random_or_stateful_model_is_not_batch_dependent(source, images):
    generator = torch.Generator().manual_seed(0)
    draw_offset = {
        "torch": lambda wrapper: torch.rand(()),
        "python": lambda wrapper: random.random(),
        "private generator": lambda wrapper: torch.rand((), generator=generator),
        "buffer": lambda wrapper: wrapper.call_count.add_(1),
    }[source]
    model = Wrapper(build_network(), lambda wrapper, network, batch: network(batch + draw_offset(wrapper)))
    assert require_logits(adapt_model(model, images), images, CLASS_COUNT) == CLASS_COUNT
    assert model.call_count == 0


def test_preserve_module_state_restores_modified_reassigned_and_cast_tensors():
    model = nn.BatchNorm1d(3)
    expected = copy.deepcopy(model.state_dict())
    weight_address = model.weight.data_ptr()
    with preserve_module_state(model), torch.no_grad():
        model.weight.mul_(2)
        model.running_mean = model.running_mean + 1
        model.double()
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert model.weight.data_ptr() == weight_address
