"""Compiles every kernel for one GPU architecture, with no GPU, and checks the result for spills. CMake calls this."""

import argparse
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fastadv_kernels.layer_cases import Layer, generate_fp8_cases, generate_layer_cases
from fastadv_kernels.quantize import supports_fp8
from fastadv_kernels.sample_inputs import KernelCase, generate_cases

SHAPES = {"mnist": (2, 1, 28, 28), "cifar": (2, 3, 32, 32), "odd": (2, 3, 299, 299)}
LAYERS = {
    "stem": Layer((128, 3, 32, 32), 64),
    "block": Layer((16, 128, 16, 16), 256, stride=2),
}


@dataclass(frozen=True)
class _OfflineDriver:
    """The part of a Triton driver that compiling needs."""

    architecture: int

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self) -> int:
        return self.architecture

    def get_current_stream(self, device: int) -> int:
        return 0


def generate_named_cases(architecture: int) -> Iterator[tuple[str, KernelCase]]:
    for name, shape in SHAPES.items():
        for case in generate_cases(shape):
            yield f"{case.name}-{name}", case
    for name, layer in LAYERS.items():
        for case in generate_layer_cases(layer, torch.bfloat16):
            yield f"{case.name}-{name}", case
    if supports_fp8(divmod(architecture, 10)):
        for case in generate_fp8_cases(LAYERS["block"], torch.bfloat16, all_tiles=True):
            yield f"{case.name}-block", case


def compile_case(case: KernelCase, architecture: int) -> list[Any]:
    """Calls the launcher with each launch turned into a compilation, so that the JIT specialises as at run time."""
    triton.runtime.driver.set_active(_OfflineDriver(architecture))
    compiled = []
    launch = JITFunction.run

    def compile_only(kernel: Any, *arguments: Any, **options: Any) -> None:
        compiled.append(launch(kernel, *arguments, **options | {"warmup": True}))

    JITFunction.run = compile_only
    try:
        case.kernel.launcher(*case.arguments)
    finally:
        JITFunction.run = launch
    return compiled


def build_cubins(architecture: int, cubin_directory: Path) -> None:
    cubin_directory.mkdir(parents=True, exist_ok=True)
    for stale in cubin_directory.glob("*.cubin"):
        stale.unlink()
    for name, case in generate_named_cases(architecture):
        for index, compiled in enumerate(compile_case(case, architecture)):
            (cubin_directory / f"{name}-{index}.cubin").write_bytes(compiled.asm["cubin"])


def read_resource_usage(cubin: Path) -> dict[str, int]:
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(cubin)]
    usage = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}


def check_spills(cubin_directory: Path) -> bool:
    """Prints each kernel's registers. A spill shows as stack or local memory."""
    spills = []
    for cubin in sorted(cubin_directory.glob("*.cubin")):
        usage = read_resource_usage(cubin)
        spills.append(usage["STACK"] + usage["LOCAL"])
        print(f"{cubin.stem:44} {usage['REG']:4} registers {spills[-1]:4} bytes spilled")
    return bool(spills) and not any(spills)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cubin_directory", type=Path)
    parser.add_argument("--build", type=int, metavar="ARCHITECTURE", help="compile for 80, 90 or 100; else check")
    options = parser.parse_args()
    if options.build:
        build_cubins(options.build, options.cubin_directory)
    elif not check_spills(options.cubin_directory):
        sys.exit(f"{options.cubin_directory} holds a kernel that spills, or no kernels")


if __name__ == "__main__":
    main()
