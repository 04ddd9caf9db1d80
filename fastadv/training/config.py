"""The settings that all methods share. Each field is a flag, a keyword of `fastadv.train` and a key of config.toml."""

from dataclasses import dataclass
from typing import Literal

from fastadv.attacks.threat_model import Norm, require_valid_eps
from fastadv.common_options import DataDirectoryOptions, ExecutionOptions
from fastadv.config_parsing import bounded_field, parse_duration
from fastadv.data.augmentation import AugmentationName
from fastadv.data.loaders.factory import LoaderName
from fastadv.errors import require


@dataclass(frozen=True, kw_only=True)
class TrainingConfig(ExecutionOptions, DataDirectoryOptions):
    data: str = "sample"
    """sample (bundled), mnist, fashion-mnist, cifar10, cifar100, svhn, a directory, .csv, .npz, .parquet or .tar."""
    extra_data: str | None = None
    """Added or synthetic training images, in any form that --data takes. Classes are matched by name."""
    extra_fraction: float | None = bounded_field(None, 0, 1, exclude_low=True, exclude_high=True)
    """The fraction of each batch that comes from --extra-data. Unset: 0.5."""
    class_balanced: bool = False
    """Sample every class equally often, repeating the images of small classes."""
    preset: str | None = None
    """Take the model, epsilon, augmentation and schedule of this named data set. A named --data implies its own."""
    limit: int | None = bounded_field(None, 2)
    """Train on this many images, plus the validation set, and score at most this many."""
    image_size: tuple[int, ...] | None = None
    """One size, or height,width. Unset: a pretrained model's for image files, or else the data's, up to 224."""
    channels: int | None = None
    """Convert the images to 1 or 3 channels. Unset: 3 for image files, and an array's own."""
    skip_corrupt: bool = False
    """Leave out image files that cannot be read, and count them."""
    loader: LoaderName | None = None
    """Unset: resident (in device memory) where the data fits, else dali for image files if installed, else torch."""
    model: str = "resnet18"
    """A built-in name, torchvision:NAME, timm:NAME, hf:NAME, package.module:factory or file.py:factory."""
    pretrained: bool = False
    """Start from the hub's weights for --model, with their normalisation and input size, and a new head."""
    weights: str | None = None
    """Fine-tune this safetensors or torch.save state dict or checkpoint."""
    weights_key: str | None = None
    """Which state dict of a --weights checkpoint that holds several."""
    mean: tuple[float, ...] | None = None
    """Subtracted from the pixels inside the model: one value a channel, with commas between."""
    std: tuple[float, ...] | None = None
    """Divides the pixels inside the model, after --mean."""
    eps: float = 8 / 255
    """The perturbation radius, for pixels in [0, 1]: 8/255 or 0.03."""
    norm: Norm = "linf"
    """The norm that eps bounds."""
    eps_warmup: float = bounded_field(0.0, 0, 1)
    """The fraction of the run over which the training radius rises from zero to eps."""
    fp8_attack: bool = False
    """Experimental: run the convolutions of multi-step training attacks in FP8 where faster. A CPU simulates it."""
    epochs: int = bounded_field(30, 1)
    """Passes over the training data."""
    budget: str | None = None
    """A time limit in place of --epochs: fit the schedule to it, as in 90s, 10m or 1h30m."""
    total_steps: int | None = bounded_field(None, 1)
    """In place of --epochs: this many steps. A --budget is recorded as the steps that it came to."""
    batch_size: int = bounded_field(64, 2)
    """Images in each update, over all ranks."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """adamw and muon have a default --lr of their own."""
    lr: float = bounded_field(0.05, 0, exclude_low=True)
    """The highest learning rate."""
    schedule: Literal["step", "one-cycle"] = "step"
    """step divides the rate by 5 each quarter of the run; one-cycle rises for a fifth of it, then falls to zero."""
    momentum: float = bounded_field(0.9, 0, 1, exclude_high=True)
    """SGD's momentum, Muon's, or AdamW's first beta."""
    weight_decay: float = bounded_field(5e-4, 0)
    """Applied to every parameter."""
    averaging: float = bounded_field(0.0, 0, 1)
    """Validate and save an EMA of the weights, whose window is this fraction of the run. Try 0.1."""
    augment: tuple[AugmentationName, ...] | None = None
    """Any of crop, flip, cutout, cutmix and color-jitter, with commas between. They add to the preset's."""
    cutout_size: float = bounded_field(0.5, 0, 1, exclude_low=True)
    """The box of --augment cutout, as a fraction of the height and width."""
    jitter_strength: float = bounded_field(0.4, 0, 1, exclude_low=True)
    """--augment color-jitter scales brightness, contrast and saturation by 1 +/- this. Hue turns by a quarter of it."""
    crop_scale: float = bounded_field(1.0, 0, 1, exclude_low=True)
    """Train on random crops of image files that keep at least this fraction of the area."""
    crop_padding: int = bounded_field(0, 0)
    """Shift each training image at random by up to this many pixels."""
    flip: bool = False
    """Mirror half of the training images."""
    seed: int = bounded_field(0, 0, 2**32 - 1)
    """Seeds the initial weights, the validation split, the data order and all noise."""
    probe_source: tuple[str, ...] | None = None
    """Source runs for transfer FGSM on the validation set. Each validation logs the loss for each source."""
    probes: int | None = bounded_field(None, 1)
    """The number of validations. Unset: as many as 3% of the run's FLOPs cover."""
    tensorboard: bool = False
    """Also log to tensorboard/ in the run directory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_valid_eps(self.eps, self.norm)
        if self.budget is not None:
            parse_duration(self.budget)
        require(not (self.pretrained and self.weights), "Give --pretrained or --weights, not both.")
        require(self.extra_data or self.extra_fraction is None, "--extra-fraction needs --extra-data.")

    def has_augmentation(self, name: AugmentationName) -> bool:
        return name in (self.augment or ())

    def fit_batch_size(self, sample_count: int, world_size: int) -> int:
        """Return `batch_size`, reduced to what `sample_count` training images can fill."""
        return min(self.batch_size, sample_count // world_size * world_size)

    def count_extra_rows(self, batch_size: int) -> int:
        return round((self.extra_fraction or 0) * batch_size)
