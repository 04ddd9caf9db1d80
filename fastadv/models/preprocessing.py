"""A network with its preprocessing, so that it takes pixels in [0, 1]."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from fastadv.data.decoding import UINT16_MAX
from fastadv.data.preprocessor import preprocess_image
from fastadv.data.resize_rule import ResizeRule
from fastadv.errors import require
from fastadv.instrumentation.module_state import get_module_device
from fastadv.models.adapter import ModelAdapter
from fastadv.models.function_module import Model, to_module
from fastadv.types import Shape


class NormalizedModel(ModelAdapter):
    """Maps float32 NCHW pixels in [0, 1] to logits. `network` is the user's unmodified module."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        network: Model,
        shape: Shape,
        classes: Sequence[str],
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        network_shape: Shape | None = None,
        *,
        for_training: bool = False,
    ) -> None:
        """`network_shape` is the network's input shape, if larger than `shape`. Attacks perturb images of `shape`."""
        network = to_module(network)
        example = torch.empty(0, *(network_shape or shape), device=get_module_device(network))
        super().__init__(network, example, len(classes), for_training=for_training)
        self.shape = shape
        self.network_shape = network_shape or shape
        self.classes = list(classes)
        self.test_files: Sequence[str] = ()
        """The test split of an image directory that had no splits of its own."""
        self.training_image_hashes: np.ndarray | None = None
        self.white_level = UINT16_MAX
        """The value of a 16-bit file that was white in training."""
        self.resize_rule: ResizeRule | None = None
        """A published model's own. None for a run."""
        self.preprocessing = {"mean": list(mean or [0.0]), "std": list(std or [1.0])}
        self.normalises = any(self.preprocessing["mean"]) or any(value != 1 for value in self.preprocessing["std"])
        for name, values in self.preprocessing.items():
            require(
                len(values) in (1, self.network_shape[0]),
                f"--{name} has {len(values)} values, but the images have {shape[0]} channel(s). Give one a channel.",
            )
            self.register_buffer(name, torch.tensor(values, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        require(min(self.preprocessing["std"]) > 0, "--std must be above zero.")

    def preprocess(self, image: Image.Image) -> Tensor:
        """Return the float32 CHW pixels in [0, 1], on the CPU, that evaluation reads from the file of `image`."""
        return preprocess_image(image, self.shape, self.white_level, self.resize_rule)

    def prepare_inputs(self, images: Tensor) -> Tensor:
        """Return the batch that `network` receives for `images`."""
        if self.network_shape != self.shape:
            images = interpolate(images, self.network_shape[1:], mode="bilinear")
            images = images.expand(-1, self.network_shape[0], -1, -1)
        if self.normalises:
            images = (images - self.mean) / self.std
        return images

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(self.prepare_inputs(images))
