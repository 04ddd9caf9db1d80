"""The options that select the evaluated model, and how its test images are read."""

from dataclasses import dataclass, field
from typing import Literal

from fastadv.common_options import DataDirectoryOptions
from fastadv.data.loaders.factory import LoaderName
from fastadv.errors import require


@dataclass(frozen=True, kw_only=True)
class TargetConfig(DataDirectoryOptions):
    checkpoint: Literal["best", "last"] | None = None
    """Which of a run's weights. Unset: best."""
    pretrained: bool = False
    """Use the hub's weights for --model, with their own head, resizing, mean and std. hf:NAME implies it."""
    weights: str | None = None
    """A safetensors or torch.save state dict for --model."""
    weights_key: str | None = None
    """Which state dict of a checkpoint that holds several."""
    mean: tuple[float, ...] | None = None
    """The normalization mean of those weights: comma-separated, one value per channel."""
    std: tuple[float, ...] | None = None
    """The normalization standard deviation, applied after --mean."""
    channels: int | None = None
    """Convert the images to the 1 or 3 channels that the model takes."""
    image_size: tuple[int, ...] | None = None
    """Crop and resize the images to this size, or height,width. Unset: the run's, or the data's up to 224."""
    skip_corrupt: bool | None = None
    """Skip image files that cannot be read. Unset: as the run did."""
    loader: LoaderName | None = None
    """dali decodes image files with DALI. Otherwise Pillow does, however the model was trained."""
    classes: tuple[str, ...] | None = None
    """The class names in the order of the model's outputs, comma-separated."""
    class_map: str | None = field(default=None, metadata={"accepts_objects": True})
    """The logit index of each class of the data: ants=310,bees=309, or a JSON file. All logits still compete."""
    allow_training_images: bool = False
    """Score images that the run was trained on, which is otherwise refused."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.weights or not self.weights_key, "--weights-key requires --weights.")
        require(not (self.pretrained and self.weights), "Give --pretrained or --weights, not both.")
        require(not (self.classes and self.class_map is not None), "Give --classes or --class-map, not both.")
