import pytest
import torch

from fastadv.errors import InputError
from fastadv.models.factory import BUILT_IN_MODELS, build_model

MNIST = (1, 28, 28)
CIFAR = (3, 32, 32)

# Derived from the paper's Table 8, and the counts usually published for the CIFAR networks.
PARAMETER_COUNTS = {
    "lenet-plus": (MNIST, 832 + 51_264 + 3_212_288 + 10_250),
    "compact": (MNIST, 544 + 32_832 + 803_072 + 2_570),
    "slim": (MNIST, 272 + 8_224 + 18_496 + 73_856 + 1_290),
    "slim-wide": (MNIST, 272 + 12_336 + 41_568 + 221_440 + 2_570),
    "deep-threshold": (MNIST, 576 + 9_280 + 32_896 + 36_992 + 55_488 + 166_080 + 1_930),
    "wide-threshold": (MNIST, 864 + 20_832 + 73_920 + 83_136 + 83_136 + 166_080 + 1_930),
    "slim-threshold": (MNIST, 272 + 12_336 + 41_568 + 221_440 + 2_570),
    "wide-foreground": (MNIST, 544 + 32_832 + 55_392 + 166_080 + 1_930),
    "slim-foreground": (MNIST, 272 + 12_336 + 41_568 + 221_440 + 2_570),
    "slim-contrast": (MNIST, 272 + 12_336 + 41_568 + 221_440 + 2_570),
    "slim-resnet": (CIFAR, 3_200 + 73_984 + 230_144 + 919_040 + 2_570),
    "mnist-a": (MNIST, 1_664 + 102_464 + 3_276_928 + 1_290),
    "mnist-b": (MNIST, 4_160 + 295_040 + 409_728 + 184_330),
    "mnist-c": (MNIST, 1_280 + 73_792 + 204_928 + 1_290),
    "mnist-d": (MNIST, 235_500 + 3 * 90_300 + 3_010),
    "resnet18": (CIFAR, 11_173_962),
    "resnet34": (CIFAR, 21_282_122),
    "preact-resnet18": (CIFAR, 11_172_170),
    "vgg16": (CIFAR, 14_728_266 - 4_224),  # Without the biases, which BatchNorm cancels.
    "vgg19": (CIFAR, 20_040_522 - 5_504),
    "wrn-28-10": (CIFAR, 36_479_194),
    "wrn-34-10": (CIFAR, 46_160_474),
}


@pytest.mark.parametrize("name", BUILT_IN_MODELS)
def test_parameter_count_matches_publication_and_other_shapes_run(name):
    shape, parameter_count = PARAMETER_COUNTS[name]
    with torch.device("meta"):
        assert sum(weight.numel() for weight in build_model(name, shape, 10).parameters()) == parameter_count
        for other_shape in (MNIST, (3, 70, 40)):
            assert build_model(name, other_shape, 3).eval()(torch.zeros(2, *other_shape)).shape == (2, 3)


@pytest.mark.parametrize("name", ["slim-contrast", "slim-threshold", "slim-foreground"])
def test_input_curve_preserves_gradient_sign(name):
    network = build_model(name, MNIST, 10)
    images = torch.rand(4, *MNIST).round(decimals=1).requires_grad_()
    contrasted = network[0](images)
    input_gradient, contrast_gradient = torch.autograd.grad(network[1:](contrasted)[:, 0].sum(), (images, contrasted))
    assert contrast_gradient.count_nonzero() > 0.9 * contrast_gradient.numel()
    assert torch.equal(input_gradient.sign(), contrast_gradient.sign())


@pytest.mark.parametrize(("name", "threshold"), [("slim-contrast", 0.5), ("deep-threshold", 0.44)])
def test_input_curve_keeps_the_threshold_that_stored_runs_were_trained_with(name, threshold):
    input_curve = build_model(name, MNIST, 10)[0]
    actual = input_curve(torch.tensor([-0.1, 0.0, 0.01, 0.1]) + threshold)
    torch.testing.assert_close(actual, torch.tensor([-1.01, 0.0, 0.401, 1.01]))


def test_building_a_network_for_the_smallest_images_leaves_its_batch_norms_untrained():
    network = build_model("deep-threshold", (1, 12, 12), 10)
    assert all(layer.training for layer in network.modules())
    batch_norms = [layer for layer in network if isinstance(layer, torch.nn.BatchNorm2d)]
    assert [int(layer.num_batches_tracked) for layer in batch_norms] == [0] * 5


@pytest.mark.parametrize(("name", "expected_bias"), [("mnist-a", -0.0174786), ("mnist-b", -0.0069782)])
def test_a_seed_gives_the_initial_weights_of_the_first_release(name, expected_bias):
    torch.manual_seed(0)
    assert build_model(name, MNIST, 10)[-1].bias[0].item() == pytest.approx(expected_bias, abs=1e-6)


def test_factory_receives_num_classes_only_if_declared(tmp_path):
    source = "from torch import nn\ndef build_sized(num_classes): return nn.Linear(1, num_classes)\n"
    (tmp_path / "my_nets.py").write_text(source + "def build_fixed(): return nn.Linear(1, 7)\n")
    assert build_model("my_nets.py:build_sized", MNIST, 3).out_features == 3
    assert build_model("my_nets:build_fixed", MNIST, 3).out_features == 7
    with pytest.raises(InputError, match="no attribute 'absent'"):
        build_model("my_nets.py:absent", MNIST, 3)
