"""Color jitter, Cutout and CutMix, against torchvision."""

import pytest
import torch
from torch.nn.functional import one_hot
from torchvision.transforms import v2

from fastadv.data.augmentation import Augmentation, apply_cutmix, apply_cutout, jitter_colors
from fastadv.data.dataset import Batch
from fastadv_kernels.rng import make_key


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_matches_torchvision(channels):
    # Four levels give gray pixels, and ties between channels.
    pixels = torch.cat([torch.rand(20, 6, 7, channels), torch.randint(4, (20, 6, 7, channels)) / 3])
    offsets = 2 * torch.rand(40, 4) - 1
    actual = jitter_colors(pixels, offsets)
    assert 0 <= actual.min() <= actual.max() <= 1
    for image, (brightness, contrast, saturation, hue), output in zip(pixels, offsets.tolist(), actual, strict=True):
        expected = v2.functional.adjust_brightness(image.permute(2, 0, 1), 1 + brightness)
        expected = v2.functional.adjust_contrast(expected, 1 + contrast)
        expected = v2.functional.adjust_saturation(expected, 1 + saturation)
        expected = v2.functional.adjust_hue(expected, hue / 4)
        torch.testing.assert_close(output.permute(2, 0, 1), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("center", "box"), [((0.5, 0.5), (2, 3, 4, 6)), ((0.0, 0.0), (0, 0, 2, 3)), ((0.99, 0.3), (5, 0, 3, 6))]
)
def test_cutout_matches_torchvision_erase(center, box):
    pixels = torch.rand(1, 8, 12, 3)
    expected = v2.functional.erase(pixels.permute(0, 3, 1, 2), *box, torch.zeros(()))
    assert torch.equal(apply_cutout(pixels, torch.tensor([center]), 0.5).permute(0, 3, 1, 2), expected)


def test_cutmix_matches_torchvision_on_the_same_draws():
    transform = v2.CutMix(num_classes=3)
    images = torch.rand(2, 3, 9, 14)
    labels = torch.tensor([2, 0])
    for seed in range(50):
        torch.manual_seed(seed)
        expected = transform(images, labels)
        torch.manual_seed(seed)
        area = 1 - torch.distributions.Beta(torch.ones(1), torch.ones(1)).sample()
        x, y = (torch.randint(length, (1,)) for length in (14, 9))
        centers = torch.cat([(y + 0.5) / 9, (x + 0.5) / 14]).expand(2, 2)
        pixels, mixed = apply_cutmix(images.permute(0, 2, 3, 1), one_hot(labels).float(), centers, area.expand(2, 1))
        torch.testing.assert_close((pixels.permute(0, 3, 1, 2), mixed), tuple(expected))


def test_cutmix_labels_are_the_pixel_fractions_in_an_odd_batch():
    labels = torch.arange(31) % 3
    images = one_hot(labels).float()[:, :, None, None].expand(-1, -1, 10, 10)
    batch = Augmentation(cutmix_class_count=3).augment_batch(Batch(images, labels), make_key(0, "cpu"), 0)
    torch.testing.assert_close(batch.labels, batch.images.mean((2, 3)))
    assert len(batch.labels.amax(1).unique()) > 10
