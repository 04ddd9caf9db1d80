"""The layer kernels against their references, which call PyTorch's own convolution, pooling and BatchNorm."""

import random

import pytest
import torch

from fastadv_kernels import channel_sums
from fastadv_kernels.batch_norm import batch_norm, batch_norm_backward
from fastadv_kernels.layer_cases import Layer, generate_fp8_cases, generate_layer_cases
from fastadv_kernels.quantize import quantize

LAYERS = {
    "3x3": Layer((2, 32, 5, 6), 48),
    "3x3-stride-2": Layer((3, 7, 7, 6), 33, stride=2, activation="silu"),
    "1x1-stride-2": Layer((2, 40, 5, 4), 16, kernel_size=1, stride=2, padding=0, activation="gelu"),
    "5x5-gray": Layer((2, 1, 9, 7), 8, kernel_size=5, padding=2),
    "7x7-stride-2-color": Layer((2, 3, 9, 12), 16, kernel_size=7, stride=2, padding=3, activation="gelu"),
}


def find_failures(layer, dtype, device, generate_cases=generate_layer_cases):
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN would round the reference to TF32.
        errors = {case.name: (case.error(), case.tolerance) for case in generate_cases(layer, dtype, device)}
    return {name: error for name, (error, tolerance) in errors.items() if not error <= tolerance}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_kernels_match_their_references(triton_device, name, dtype):
    if dtype == torch.bfloat16 and triton_device.type == "cpu":
        pytest.skip("Triton's interpreter has no bf16 matrix product")
    assert find_failures(LAYERS[name], dtype, triton_device) == {}


@pytest.mark.parametrize("seed", range(6))
def test_kernels_match_on_random_geometry(triton_device, seed):
    sample_integer = random.Random(seed).randint
    kernel_size = sample_integer(1, 5)
    shape = sample_integer(1, 3), sample_integer(1, 8), sample_integer(8, 11), sample_integer(8, 11)
    layer = Layer(shape, sample_integer(1, 20), kernel_size, sample_integer(1, 3), sample_integer(0, kernel_size - 1))
    assert find_failures(layer, torch.float32, triton_device) == {}


@pytest.mark.parametrize(
    "layer", [Layer((2, 32, 5, 4), 32, stride=2), Layer((3, 32, 5, 3), 96, 1, 1, 0)], ids=["3x3", "1x1"]
)
def test_fp8_kernels_match_their_references(fp8_device, layer):
    assert find_failures(layer, torch.float32, fp8_device, generate_fp8_cases) == {}


def test_quantize_rounds_as_pytorch_does_at_every_magnitude(fp8_device):
    """A row is longer than a block, and has ties and subnormal results."""
    magnitudes = torch.tensor([0, 1e-25, 1, 1e25]).view(-1, 1, 1, 1) * torch.logspace(-5, 0, 19)
    values = (torch.randn(4, 33, 17, 19) * magnitudes).to(fp8_device, torch.bfloat16)
    quantized, scales = quantize.operator(values, False)
    scaled = values / scales.view(-1, 1, 1, 1)
    assert torch.equal(quantized.float(), scaled.to(torch.float8_e4m3fn).float())
    assert scaled.abs().amax((1, 2, 3)).div(8).floor().tolist() == [0, 1, 1, 1]


def test_traced_shapes_and_strides_match_eager(triton_device):
    for layer in (Layer((2, 5, 4, 4), 6), Layer((2, 3, 4, 4), 6, activation="silu")):
        for case in generate_layer_cases(layer, torch.float32, triton_device):
            torch.library.opcheck(case.kernel.operator, case.arguments, test_utils=("test_faketensor",))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["convolution-0", "convolution-pooled-0", "max_pool-2", "classifier_head-relu"])
def test_nan_propagates_to_the_output(triton_device, name):
    """A ReLU or a maximum that dropped NaN would let a diverged model pass as a robust one."""
    cases = generate_layer_cases(Layer((2, 5, 4, 4), 6), torch.float32, triton_device)
    case = next(case for case in cases if case.name == name)
    features = case.arguments[0]
    features[(0,) * features.dim()] = torch.nan
    output = case.kernel.operator(*case.arguments)[0]
    assert output[0].isnan().any()
    assert output[1].isfinite().all()


def test_batch_norm_with_several_iterations_and_a_large_mean(triton_device, monkeypatch):
    """E[x^2] - E[x]^2 in fp32 would lose this variance entirely."""
    monkeypatch.setattr(channel_sums, "_MAX_PARTIALS", 2)
    features = 1000 + 0.1 * torch.randn(3, 5, 21, 21, device=triton_device)
    weight = torch.ones(5, device=triton_device)
    arguments = features, weight, weight.clone(), weight.clone(), 0.1, 1e-12, None, None, None, None, "none", False
    normalized, _, mean, inverse_std = batch_norm.operator(*arguments)
    expected_variance, expected_mean = torch.var_mean(features.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(mean, expected_mean.float())
    torch.testing.assert_close(inverse_std, expected_variance.rsqrt().float(), atol=0, rtol=1e-4)
    torch.testing.assert_close(normalized.var((0, 2, 3), correction=0), weight, atol=1e-3, rtol=0)
    arguments = torch.randn_like(features), features, weight, mean, inverse_std
    gradients = batch_norm_backward.operator(*arguments)
    torch.testing.assert_close(gradients, batch_norm_backward.reference(*arguments), atol=1e-3, rtol=1e-3)
