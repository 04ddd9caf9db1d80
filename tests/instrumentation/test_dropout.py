import pytest
import torch
from torch import nn
from torch.nn import functional

from fastadv.errors import InputError
from fastadv.instrumentation.dropout import DropoutInterceptor, DropoutPlan
from fastadv.models.factory import build_model


class ActivationNetwork(nn.Module):
    """A network whose activation function is a parameter."""

    def __init__(self, activate):
        super().__init__()
        self.conv = nn.Conv2d(1, 3, 3)
        self.hidden = nn.Linear(12, 5)
        self.out = nn.Linear(5, 2)
        self.activate = activate

    def forward(self, images):
        return self.out(self.activate(self.hidden(self.activate(self.conv(images)).flatten(1))))


def apply_relu_in_place(features):
    features.relu_()
    return features


ACTIVATION_VARIANTS = [
    nn.ReLU(),
    nn.ReLU(inplace=True),
    functional.relu,
    torch.relu,
    torch.Tensor.relu_,
    apply_relu_in_place,
]


@pytest.mark.parametrize("activate", [*ACTIVATION_VARIANTS, lambda features: torch.relu(input=features)])
def test_dropout_masks_conv_channels_and_dense_units(activate):
    model = ActivationNetwork(activate)
    images = torch.rand(4, 1, 4, 4, requires_grad=True)
    plan = DropoutPlan(model, images.detach(), "branches")
    masks = torch.rand(4, plan.column_count)
    with DropoutInterceptor(plan, masks):
        actual = model(images)
    features = model.conv(images).relu() * masks[:, :3, None, None]
    expected = model.out(model.hidden(features.flatten(1)).relu() * masks[:, 3:])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output.sum(), images) for output in (actual, expected)))


@pytest.mark.parametrize(
    ("name", "branch_site_count", "total_site_count"),
    [
        ("lenet-plus", 3, 3),
        ("mnist-c", 3, 3),
        ("resnet18", 9, 17),
        ("preact-resnet18", 17, 17),
        ("torchvision:resnet18", 9, 17),
    ],
)
def test_branches_placement_excludes_skip_path(name, branch_site_count, total_site_count):
    model = build_model(name, (3, 32, 32), 10)
    images = torch.rand(2, 3, 32, 32)
    assert [len(DropoutPlan(model, images, placement).sites) for placement in ("branches", "all")] == [
        branch_site_count,
        total_site_count,
    ]


@pytest.mark.parametrize("batch_first", [True, False])
def test_tokens_share_image_mask(batch_first):
    class TokenNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.dense = nn.Linear(4, 6)

        def forward(self, images):
            return functional.gelu(self.dense(images[:, 0] if batch_first else images[:, 0].transpose(0, 1)))

    model = TokenNetwork()
    images = torch.rand(5, 1, 3, 4)
    masks = torch.rand(5, 6)
    with DropoutInterceptor(DropoutPlan(model, images, "all"), masks):
        actual = model(images)
    torch.testing.assert_close(actual, model(images) * (masks[:, None] if batch_first else masks))


def test_plan_rejects_model_without_activations():
    with pytest.raises(InputError, match="no activation function"):
        DropoutPlan(nn.Sequential(nn.Flatten(), nn.Linear(4, 2)), torch.rand(2, 1, 2, 2), "branches")


def test_plan_preserves_buffers_modes_and_rng_state():
    model = nn.Sequential(nn.BatchNorm2d(1), nn.ReLU(), nn.Dropout()).eval()
    images = torch.rand(2, 1, 2, 2)
    rng_state = torch.get_rng_state()
    DropoutPlan(model, images, "all")
    assert model[0].running_mean == 0
    assert not model[0].training
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_dense_placement_selects_only_dense_activations():
    plan = DropoutPlan(build_model("lenet-plus", (1, 28, 28), 10), torch.rand(2, 1, 28, 28), "dense")
    assert (len(plan.sites), plan.column_count) == (1, 1024)
