"""Run by torchrun for the tests: the command line, where rank 1 alone fails at the stage that argv[1] names."""

import os
import sys

import torch

from fastadv.cli import main
from fastadv.compiler import compiled_segment
from fastadv.training import engine
from tests.compiler.fake_compiler import substitute_operator

build_program = engine.build_program


def build_program_or_fail(function, execution, *arguments):
    program = build_program(function, execution, *arguments)
    if execution.trace:
        raise RuntimeError("simulated failure")
    return program


if __name__ == "__main__":
    is_failing_rank = os.environ["RANK"] == "1"
    operator = torch.ops.aten.threshold_backward.default if is_failing_rank else None
    compiled_segment.load_or_compile = substitute_operator(operator, lambda gradient, *_: -gradient)
    if is_failing_rank and sys.argv[1] == "tracing":
        engine.build_program = build_program_or_fail
    sys.exit(main(sys.argv[2:]))
