import pytest
import torch

from fastadv_kernels import l2_step, linf_step
from fastadv_kernels.sample_inputs import TOLERANCE, generate_cases


@pytest.mark.parametrize("shape", [(3, 3, 19, 23), (2, 1, 28, 28), (1, 2, 1, 5)])
def test_every_layout_and_dtype(triton_device, shape):
    errors = {case.name: case.error() for case in generate_cases(shape, triton_device)}
    assert {name: error for name, error in errors.items() if not error <= TOLERANCE} == {}


def test_traced_shapes_and_strides_match_eager(triton_device):
    for case in generate_cases((2, 3, 5, 4), triton_device):
        torch.library.opcheck(case.kernel.operator, case.arguments, test_utils=("test_schema", "test_faketensor"))
        assert case.kernel.operator(*case.arguments).shape == case.kernel.reference(*case.arguments).shape


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kernel", [linf_step, l2_step], ids=lambda kernel: kernel.name)
def test_mixed_layouts_and_non_finite_gradients(triton_device, kernel):
    origin = torch.rand(2, 3, 5, 7, device=triton_device)
    current = origin.to(memory_format=torch.channels_last)
    gradient = torch.randn(5, 7, 3, 2, device=triton_device).permute(3, 2, 0, 1)
    gradient[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, 0])
    arguments = current, gradient, origin, origin.new_tensor(0.05), origin.new_tensor([0.01, 0.2])
    torch.testing.assert_close(kernel.operator(*arguments), kernel.reference(*arguments), atol=TOLERANCE, rtol=0)
    assert kernel.operator(*arguments).isfinite().all()
