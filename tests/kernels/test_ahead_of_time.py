import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.compiles

SPILLING_KERNEL = """
import pathlib, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

@triton.jit
def spill(values):
    pointers = values + tl.arange(0, 8192)
    loaded = tl.load(pointers)
    tl.store(pointers, loaded / tl.sum(loaded))

source = ASTSource(spill, {"values": "*fp32"})
compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"maxnreg": 24})
pathlib.Path("spill.cubin").write_bytes(compiled.asm["cubin"])
"""


def test_the_spill_check_fails_on_a_spill(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    (tmp_path / "spilling_kernel.py").write_text(SPILLING_KERNEL)
    subprocess.run([sys.executable, "spilling_kernel.py"], env=environment, check=True)
    command = [sys.executable, "-m", "fastadv_kernels.ahead_of_time", "."]
    check = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert check.returncode == 1
    assert int(check.stdout.split()[3]) > 0
