"""The reproduction config. Each field is a flag of `fastadv reproduce`."""

from dataclasses import dataclass

from fastadv import methods
from fastadv.common_options import DataDirectoryOptions, PrecisionOptions
from fastadv.config_parsing import bounded_field, parse_number
from fastadv.errors import make_unknown_choice_error, require
from fastadv.models.factory import BUILT_IN_MODELS
from fastadv.reproduction.experiment import RunSpec
from fastadv.reproduction.published import WHITE_BOX
from fastadv.reproduction.tables import make_row_run
from fastadv.training.presets import PRESETS

_ENSEMBLE_ROWS = [row.lower() for row in WHITE_BOX["mnist"] if row.startswith("EAT-")]


def _matches_method(name: str, spec: RunSpec) -> bool:
    """`name` is a method's, or that of one ensemble in the paper's tables."""
    if name.lower() in _ENSEMBLE_ROWS:
        return name.upper() in WHITE_BOX[spec.data] and make_row_run(name, spec.data) == spec
    return methods.find_method(name)[0] == spec.method


@dataclass(frozen=True, kw_only=True)
class ReproductionConfig(PrecisionOptions, DataDirectoryOptions):
    out: str = "runs/reproduction"
    """The directory for runs and results. Finished ones are reused."""
    seeds: int = bounded_field(1, 1)
    """Train each run with this many seeds, and report the mean and standard deviation."""
    scale: float = bounded_field(1.0, 0, 1, exclude_low=True)
    """Train for this fraction of the paper's epochs, and evaluate this fraction of the test images."""
    full: tuple[str, ...] = ()
    """Comma-separated methods that train for all of the paper's epochs, regardless of --scale."""
    scale_of: tuple[str, ...] = ()
    """Override --scale for some methods or networks, as in pgd=0.02,mnist-b=0.01."""
    only: tuple[str, ...] = ()
    """Run only these comma-separated methods, data sets, or both. A row such as eat-d selects one ensemble."""
    limit: int | None = bounded_field(None, 1)
    """The number of test images to evaluate. Unset: 10,000 times --scale, and at least 100."""
    costly_limit: int | None = bounded_field(None, 1)
    """The image count for standard, AutoAttack, DeepFool, C&W and attack sweeps. Unset: a tenth of --limit."""
    model: str | None = None
    """Replace every network of the papers with this one, for a smoke test."""
    data: tuple[str, ...] = ()
    """A local file for a named data set, as in cifar10=FILE.npz."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for entry in self.data:
            name, _, path = entry.partition("=")
            require(name in WHITE_BOX and path, f"Write --data as NAME=PATH, with one of: {', '.join(WHITE_BOX)}.")
        for name in self.only:
            if name not in WHITE_BOX and name.lower() not in (*methods.METHODS, *methods.ALIASES, *_ENSEMBLE_ROWS):
                choices = [*WHITE_BOX, *methods.METHODS, *_ENSEMBLE_ROWS]
                raise make_unknown_choice_error("method or data set", name, choices)
        for name, fraction in self.scale_overrides.items():
            require(0 < fraction <= 1, f"--scale-of gives {name} {fraction}, but it must be above 0 and at most 1.")

    @property
    def scale_overrides(self) -> dict[str, float]:
        """The scale from --scale-of and --full, by method or network name."""
        require(all("=" in entry for entry in self.scale_of), "Write --scale-of as NAME=FRACTION, like pgd=0.02.")
        pairs = [*(entry.split("=", 1) for entry in self.scale_of), *((name, "1") for name in self.full)]
        return {
            name if name in BUILT_IN_MODELS else methods.find_method(name)[0]: parse_number(fraction)
            for name, fraction in pairs
        }

    def is_selected(self, spec: RunSpec) -> bool:
        dataset_names = {name for name in self.only if name in WHITE_BOX}
        method_names = set(self.only) - dataset_names
        has_selected_method = not method_names or any(_matches_method(name, spec) for name in method_names)
        return spec.data in (dataset_names or WHITE_BOX) and has_selected_method

    def get_scale(self, spec: RunSpec) -> float:
        network = spec.options.get("model", PRESETS[spec.data].settings["model"])
        overrides = self.scale_overrides
        return overrides.get(network, overrides.get(spec.method, self.scale))

    def get_image_count(self, costly: bool) -> int:
        image_count = self.limit or max(100, round(10_000 * self.scale))
        if costly:
            return self.costly_limit or max(1, image_count // 10)
        return image_count

    @property
    def data_paths(self) -> dict[str, str]:
        return dict(entry.split("=", 1) for entry in self.data)
