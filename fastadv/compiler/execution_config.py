"""Which optimizations a program runs with."""

import enum
from dataclasses import dataclass

import torch

_PRECISION_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Rewrite(enum.Flag):
    """One switch for each rewrite of a model's operators."""

    NONE = 0
    CHANNELS_LAST = enum.auto()
    FP32_HEAD = enum.auto()
    """Run the last dense layer in fp32: attacks compare logits more finely than bf16 resolves them."""
    POOL_FIRST = enum.auto()
    """Move a bias, a monotonic activation and a dropout mask after the max pooling that follows them."""
    FOLD_BATCH_NORM = enum.auto()
    REORDER_DENSE = enum.auto()
    """Permute a dense layer's weight once, in place of its channels_last input in every pass."""
    HWCN_STEM = enum.auto()
    FFT_CONV = enum.auto()
    WINOGRAD = enum.auto()
    DEPTHWISE_BACKWARD = enum.auto()
    IM2COL_BACKWARD = enum.auto()
    ATTENTION_MATMUL = enum.auto()
    FUSE_KERNELS = enum.auto()
    """Replace groups of traced operators with Triton kernels. It has no effect on a CPU."""
    ALL = 2**12 - 1


@dataclass(frozen=True)
class ExecutionConfig:
    dtype: torch.dtype = torch.float32
    rewrites: Rewrite = Rewrite.NONE
    trace: bool = False
    """Trace the program once and replay its graph. `compile` and `cuda_graph` require it."""
    compile: bool = False
    cuda_graph: bool = False
    emulates_trace: bool = False
    """Apply to untraced attack passes the rewrites that only a trace amortizes, so that both return the same bits."""

    @property
    def precision_name(self) -> str:
        return _PRECISION_NAMES[self.dtype]

    def to_eager(self) -> "ExecutionConfig":
        """Return the same precision and rewrites without tracing."""
        return ExecutionConfig(self.dtype, self.rewrites, emulates_trace=self.emulates_trace)

    def __str__(self) -> str:
        """The `fast_path` value of summary.json and of an evaluation's provenance."""
        switches = {
            "rewritten": bool(self.rewrites),
            "traced": self.trace,
            "compiled": self.compile,
            "CUDA graph": self.cuda_graph,
        }
        enabled_names = [name for name, enabled in switches.items() if enabled]
        return ", ".join([self.precision_name, *(enabled_names or ["eager"])])


EAGER_FP32 = ExecutionConfig()
"""The reference that every other configuration is checked against."""
