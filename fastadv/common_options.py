"""Options that several commands share. A command's config dataclass inherits the ones that it takes."""

from dataclasses import dataclass

from fastadv.config_parsing import validate_bounds


@dataclass(frozen=True, kw_only=True)
class Options:
    """Validates every `bounded_field` on construction."""

    def __post_init__(self) -> None:
        validate_bounds(self)


@dataclass(frozen=True, kw_only=True)
class DataDirectoryOptions(Options):
    data_dir: str | None = None
    """Where named data sets are stored. Unset: the run's, $FASTADV_DATA_DIR, or ~/.cache/fastadv/data."""


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    device: str | None = None
    """cpu, cuda or cuda:N. Unset: cuda if it is available."""


@dataclass(frozen=True, kw_only=True)
class PrecisionOptions(DeviceOptions):
    amp: bool = False
    """Mixed precision: bf16 where the hardware has it, and fp16 on older GPUs. Accuracy is always scored in fp32."""


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions(PrecisionOptions):
    compile: bool | None = None
    """Use torch.compile. Unset: where the FLOP count is large enough to amortize compilation."""
    cuda_graph: bool | None = None
    """Replay each step as one CUDA graph. Unset: on a GPU."""
