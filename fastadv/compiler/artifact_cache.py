"""Stores compiled graphs under the user's cache directory."""

import contextlib
import functools
import hashlib
import io
import os
import re
import stat
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.fx import Graph, map_arg

import fastadv_kernels
from fastadv.atomic_io import get_cache_directory
from fastadv.compiler.artifact import Artifact, CompiledFunction, load_artifact

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_COMPILER_VARIABLE = re.compile(r"CXX|ATEN_CPU_CAPABILITY|TORCHINDUCTOR_(?!CACHE_DIR|COMPILE_THREADS).*")


def _describe_graph(graph: Graph) -> list[object]:
    """Node names are omitted, since they depend on the rest of the trace."""
    names = {node: f"%{index}" for index, node in enumerate(graph.nodes)}
    return [(node.op, str(node.target), map_arg((node.args, node.kwargs), names.__getitem__)) for node in graph.nodes]


def _describe_inputs(inputs: Sequence[Tensor]) -> list[object]:
    storage_indices: dict[int, int] = {}
    descriptions: list[object] = []
    for tensor in inputs:
        storage_index = storage_indices.setdefault(tensor.untyped_storage().data_ptr(), len(storage_indices))
        layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        descriptions.append((layout, tensor.dtype, tensor.device, storage_index, tensor.is_conj(), tensor.is_neg()))
    return descriptions


@functools.cache
def _hash_sources() -> str:
    """These files define the artifact's format, the compiler's options and the layouts that the kernels return."""
    paths = [*Path(__file__).parent.glob("*.py"), *Path(fastadv_kernels.__file__).parent.glob("*.py")]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()


def _describe_platform(device: torch.device) -> list[object]:
    # The CPU kernels are built with -march=native.
    platform = [sys.version, torch.__version__, torch.version.git_version, sorted(torch.cpu.get_capabilities().items())]
    if device.type != "cuda":
        return [*platform, torch.get_num_threads()]
    import triton

    hardware = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    return [*platform, hardware, triton.__version__, torch.backends.cudnn.version()]


@functools.cache
def _describe_inductor_config() -> str:
    """The caller's overrides. They are read once, since torch 2.11 also lists each option that a compile restored."""
    from torch._inductor import config

    return str(config.codegen_config())


def _describe_settings() -> list[object]:
    backends = torch.backends
    operators = [backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul]  # type: ignore[attr-defined]
    return [
        [operator.fp32_precision for operator in operators],
        (backends.cudnn.enabled, backends.cudnn.deterministic, backends.mkldnn.enabled),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
        sorted(item for item in os.environ.items() if _COMPILER_VARIABLE.fullmatch(item[0])),
        _describe_inductor_config(),
    ]


def compute_cache_key(graph: Graph, inputs: Sequence[Tensor], device: torch.device) -> str:
    """Hash everything that the generated code depends on."""
    parts = _describe_graph(graph), _describe_inputs(inputs), _describe_platform(device), _describe_settings()
    return hashlib.sha256(repr((parts, _hash_sources())).encode()).hexdigest()


def _prepare_cache_directory() -> Path | None:
    """Return None if it cannot be created or if another user can write to it, since its entries are executed."""
    try:
        directory = get_cache_directory("compiled")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except (OSError, RuntimeError):
        return None
    is_private = status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return directory if is_private else None


def _read_entry(path: Path) -> Artifact:
    content = path.read_bytes()
    payload = content[_CHECKSUM_BYTES:]
    if hashlib.sha256(payload).digest() != content[:_CHECKSUM_BYTES]:
        raise ValueError(f"The checksum of {path} does not match its content.")
    return Artifact(**torch.load(io.BytesIO(payload), weights_only=True))


def _write_entry(path: Path, artifact: Artifact) -> None:
    buffer = io.BytesIO()
    torch.save(artifact._asdict(), buffer)
    payload = buffer.getvalue()
    # Each writer has its own temporary file, with mode 0600, so that two processes can write the same entry.
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete_on_close=False) as file:
        file.write(hashlib.sha256(payload).digest() + payload)
        file.close()
        Path(file.name).replace(path)


def load_or_compile(graph: Graph, inputs: Sequence[Tensor], device: torch.device) -> CompiledFunction:
    """Return `graph` compiled for tensors with the layouts of `inputs`, from the cache if possible."""
    directory = _prepare_cache_directory()
    path = directory and directory / compute_cache_key(graph, inputs, device)
    if path:
        with contextlib.suppress(Exception):  # An entry that is missing, damaged or fails to load is rebuilt.
            return load_artifact(_read_entry(path))
    # Importing Inductor takes seconds, which a cache hit avoids.
    from fastadv.compiler.inductor import compile_graph

    artifact = compile_graph(graph, inputs, device)
    if path:
        with contextlib.suppress(OSError):  # Without a writable cache, the next run compiles again.
            _write_entry(path, artifact)
    return load_artifact(artifact)
