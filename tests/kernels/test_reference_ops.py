"""The references against closed forms and external oracles. The Triton kernels are compared with the references."""

import itertools

import pytest
import torch
from scipy import stats
from torch import tensor
from torchvision.transforms.v2 import functional as transforms

from fastadv_kernels import assemble_batch, dropout_masks, l2_random_init, l2_step, linf_random_init, linf_step
from fastadv_kernels.rng import FIRST_ROW, draw_uniform, make_key, offset_key

KEY = make_key(7, "cpu")


def make_row(*values):
    return tensor(values).view(1, 1, 1, -1)


def test_linf_step_updates_projects_and_clips():
    origin = make_row(0.5, 0.5, 0.99, 0.5)
    current = make_row(0.5, 0.58, 0.99, 0.5)
    stepped = linf_step(current, make_row(-3.0, 1e-30, 1.0, 0.0), origin, tensor(0.05), tensor(0.1))
    torch.testing.assert_close(stepped, make_row(0.45, 0.6, 1.0, 0.5))


@pytest.mark.parametrize("scale", [1.0, 1e-10, 1e-30, 1e30])
def test_l2_step_ignores_the_gradients_scale(scale):
    origin = make_row(0.5, 0.5)
    torch.testing.assert_close(
        l2_step(origin, make_row(3.0, -4.0) * scale, origin, tensor(0.5), tensor(0.1)), make_row(0.56, 0.42)
    )


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    ("random_init", "step", "order"), [(linf_random_init, linf_step, torch.inf), (l2_random_init, l2_step, 2)]
)
def test_points_stay_in_the_ball_and_in_range(seed, random_init, step, order):
    torch.manual_seed(seed)
    origin = torch.rand(4, *torch.randint(1, 6, (3,))).round(decimals=1)
    eps = torch.rand(()) * (seed > 0)
    initial = random_init(origin, eps, KEY, seed)
    for point in (initial, step(initial, torch.randn_like(origin), origin, torch.rand(()) * 3, eps)):
        assert 0 <= point.min() <= point.max() <= 1
        assert (point - origin).flatten(1).norm(order, dim=1).max() <= eps + 1e-6 * (seed > 0)


def test_random_inits_are_uniform_in_their_balls():
    grey = torch.full((4000, 1, 1, 3), 0.5)
    cube = (linf_random_init(grey, tensor(0.25), KEY, 0) - 0.5) / 0.25
    ball = ((l2_random_init(grey, tensor(0.25), KEY, 0) - 0.5) / 0.25).flatten(1)
    assert stats.kstest(cube.flatten(), "uniform", (-1, 2)).pvalue > 0.01
    assert stats.kstest(ball.norm(dim=1) ** 3, "uniform").pvalue > 0.01
    # Archimedes: on a sphere, each coordinate is uniform.
    assert stats.kstest(ball[:, 0] / ball.norm(dim=1), "uniform", (-1, 2)).pvalue > 0.01


def test_noise_is_uncorrelated_across_every_field_of_the_key():
    samples = [draw_uniform(KEY, 0, 64, 512), draw_uniform(KEY, 1, 64, 512)]
    samples += [draw_uniform(offset_key(KEY, field, 1), 0, 64, 512) for field in range(4)]
    samples.append(samples[0].roll(1, dims=1))
    correlation = torch.corrcoef(torch.stack(samples).flatten(1)) - torch.eye(len(samples))
    assert correlation.abs().max() < 4 / (64 * 512) ** 0.5


def test_noise_depends_on_the_index_in_the_global_batch():
    assert torch.equal(draw_uniform(KEY, 3, 8, 5)[4:], draw_uniform(offset_key(KEY, FIRST_ROW, 4), 3, 4, 5))


@pytest.mark.parametrize("probability", [0.0, 0.25, 0.8])
def test_masks_drop_at_the_rate_and_keep_the_mean(probability):
    masks = dropout_masks(tensor(probability), KEY, 0, 200, 500)
    assert (masks == 0).float().mean() == pytest.approx(probability, abs=0.005)
    assert masks[masks != 0].unique().tolist() == pytest.approx([1 / (1 - probability)])


def test_batches_are_torchvisions_pad_crop_and_flip():
    images = torch.randint(1, 256, (3, 5, 6, 3), dtype=torch.uint8)
    batch = assemble_batch(images, torch.full((600,), 2), KEY, 0, 2, True)
    padded = transforms.pad(images[2].permute(2, 0, 1) / 255, [2])
    crops = [transforms.crop(padded, top, left, 5, 6) for top, left in itertools.product(range(5), repeat=2)]
    allowed = torch.stack([*crops, *map(transforms.horizontal_flip, crops)])
    matches = (batch[:, None] == allowed).flatten(2).all(2)
    assert matches.any(1).all(), "an image is no pad-crop or flip"
    assert matches.any(0).all(), "a shift or flip never occurs"
    assert batch.is_contiguous(memory_format=torch.channels_last)
