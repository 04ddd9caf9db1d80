import os
import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The thresholds are glibc's.")

COUNT_PAGE_FAULTS = """
import resource
import torch
from fastadv.allocator import retain_freed_memory

retain_freed_memory(torch.device("cpu"))
bytearray(40 * 2**20)
initial_count = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
for _ in range(10):
    bytearray(40 * 2**20)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - initial_count)
"""


@pytest.mark.parametrize(("environment", "is_reused"), [({}, True), ({"MALLOC_MMAP_THRESHOLD_": "131072"}, False)])
def test_a_freed_block_is_reused_unless_the_user_configured_malloc(environment, is_reused):
    command = [sys.executable, "-c", COUNT_PAGE_FAULTS]
    page_fault_count = int(subprocess.check_output(command, env=os.environ | environment))
    assert (page_fault_count < 100) == is_reused
