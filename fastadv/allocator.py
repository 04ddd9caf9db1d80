"""Stops glibc from returning a step's freed tensors to the system, which would fault their pages in at every step."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MAX_HEAP_BLOCK_BYTES = 2**26
_MAX_RETAINED_BYTES = 2**30
_USER_SETTINGS = ("GLIBC_TUNABLES", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_")


def retain_freed_memory(device: torch.device) -> None:
    """The setting lasts for the process, since glibc cannot return to its dynamic thresholds."""
    if device.type != "cpu" or platform.libc_ver()[0] != "glibc" or any(name in os.environ for name in _USER_SETTINGS):
        return
    libc = ctypes.CDLL(None)
    # Either call freezes both thresholds, and the mmap threshold must not stay at its initial 128 KiB.
    if libc.mallopt(_M_MMAP_THRESHOLD, _MAX_HEAP_BLOCK_BYTES):
        libc.mallopt(_M_TRIM_THRESHOLD, _MAX_RETAINED_BYTES)
