"""Chooses the fastest correct candidate for each region, and caches the choice by card and versions."""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import Node

import fastadv_kernels
from fastadv.atomic_io import write_json
from fastadv.compiler.fusion.measurement import (
    allows_tf32,
    are_outputs_close,
    compute_outputs,
    measure_device_seconds,
    sample_inputs,
)
from fastadv.compiler.fusion.region import UNFUSED, Call, Region
from fastadv.compiler.fusion.tensor_specs import get_spec

Timer = Callable[[Callable[[], object], torch.device], float]
_REGIONS_PER_BATCH = 6
"""Regions whose candidates compile at the same time. Their test inputs are all in device memory."""
_logger = logging.getLogger(__name__)


@functools.cache
def describe_environment(device: torch.device) -> str:
    """Everything apart from a region itself that its choice depends on."""
    import triton

    paths = [*Path(fastadv_kernels.__file__).parent.glob("*.py"), *Path(__file__).parent.glob("*.py")]
    source_hash = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:12]
    hardware = "CPU"
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, cuDNN {torch.backends.cudnn.version()}"
    return f"{hardware}, torch {torch.__version__}, Triton {triton.__version__}, kernels {source_hash}"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _read_choices(path: Path) -> dict[str, str]:
    try:
        choices = json.loads(path.read_text())
    except (OSError, ValueError):
        return {}
    return choices if isinstance(choices, dict) else {}


def _is_triton_only(region: Region, name: str) -> bool:
    return all(isinstance(step, Call) and step.target.namespace == "fastadv" for step in region.candidates[name])


class KernelSelector:
    """Measures regions until it has spent `time_limit` seconds. After that, a new region stays unfused."""

    def __init__(
        self, device: torch.device, cache_directory: Path, time_limit: float, timer: Timer = measure_device_seconds
    ) -> None:
        self.device = device
        self.choices: dict[str, str] = {}
        """The candidate in use for each key. An entry that is set before its region is seen is used as it is."""
        self.timings: dict[str, dict[str, float | None]] = {}
        """Seconds by key and candidate, for the regions measured here. None: it was wrong, or it raised."""
        self.remaining_seconds = time_limit
        self.allows_measuring = True
        self._unmeasured_keys: set[str] = set()
        """Those in `choices` that are unfused because they have not been measured."""
        self._timer = timer
        self.environment = describe_environment(device)
        self._cache_path = cache_directory / f"{_hash_text(self.environment)}.json"
        self._cache = _read_choices(self._cache_path)

    def get_key(self, region: Region) -> str:
        """It covers the environment, so a choice that was recorded on another card matches no region."""
        settings = allows_tf32(self.device), torch.backends.cudnn.benchmark
        shape = "x".join(map(str, get_spec(region.outputs[0]).shape))
        kind = f"{region.kind} with fp8" if region.approximate_candidates else region.kind
        return f"{kind} {shape} {_hash_text(f'{self.environment} {settings} {region.describe()}')}"

    def restore_choices(self, choices: Mapping[str, str]) -> None:
        self.choices.update(choices)
        self._unmeasured_keys -= choices.keys()

    def __call__(self, regions: Sequence[Region]) -> list[str]:
        keys = [self.get_key(region) for region in regions]
        pending = {}
        for key, region in zip(keys, regions, strict=True):
            known = self.choices.get(key, self._cache.get(key))
            if known in (UNFUSED, *region.candidates) and key not in self._unmeasured_keys:
                self.choices[key] = known
            else:
                self.choices[key] = UNFUSED
                self._unmeasured_keys.add(key)
                pending[key] = region
        for batch in itertools.batched(pending.items(), _REGIONS_PER_BATCH):
            if self.allows_measuring and self.remaining_seconds > 0:
                started = time.perf_counter()
                self._measure_regions(dict(batch))
                self.remaining_seconds -= time.perf_counter() - started
        return [self.choices[key] for key in keys]

    def _measure_regions(self, regions: Mapping[str, Region]) -> None:
        inputs = {key: sample_inputs(region, self.device) for key, region in regions.items()}
        if self.device.type == "cuda":
            # Triton compiles on a first call, mostly without the GIL. The measurement below meets any error again.
            with ThreadPoolExecutor(initializer=torch.cuda.set_device, initargs=(self.device,)) as executor:
                for key, region in regions.items():
                    for name in filter(functools.partial(_is_triton_only, region), region.candidates):
                        executor.submit(lambda *job: bool(compute_outputs(*job)), region, name, inputs[key])
        for key, region in regions.items():
            expected = compute_outputs(region, UNFUSED, inputs[key])
            names = [UNFUSED, *region.candidates]
            self.timings[key] = {name: self._measure_candidate(region, name, inputs[key], expected) for name in names}
            seconds = {name: value for name, value in self.timings[key].items() if value is not None}
            self.choices[key] = min(seconds, key=seconds.__getitem__, default=UNFUSED)
        self._unmeasured_keys -= regions.keys()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # Each timing leaves the memory pool of its CUDA graph behind.
        self._cache = _read_choices(self._cache_path) | {key: self.choices[key] for key in regions}
        with contextlib.suppress(OSError):  # Without a writable cache, the next run measures again.
            self._cache_path.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._cache_path, self._cache)

    def _measure_candidate(
        self, region: Region, name: str, inputs: dict[Node, Tensor], expected: list[Tensor]
    ) -> float | None:
        try:
            if name in region.approximate_candidates:
                expected = compute_outputs(region, name, inputs, as_reference=True)
                inputs = region.run_loop_invariants(name, inputs)
            if name != UNFUSED and not are_outputs_close(region, compute_outputs(region, name, inputs), expected):
                _logger.debug("Candidate %r for a %s differs from the reference.", name, region.kind)
                return None
            return self._timer(functools.partial(compute_outputs, region, name, inputs), self.device)
        except Exception:  # A kernel can fail to compile, or need more shared memory than this card has.
            _logger.debug("Candidate %r for a %s raised.", name, region.kind, exc_info=True)
            return None
