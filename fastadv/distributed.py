"""The processes that `torchrun` started, and their collectives. A single process runs the same code."""

import atexit
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastadv.console import console
from fastadv.errors import InputError, require

COLLECTIVE_TIMEOUT = timedelta(days=1)
"""One rank's shard of an evaluation can take hours longer than another's. A rank that dies is detected at once."""

_all_reduce_suspended: ContextVar[bool] = ContextVar("all_reduce_suspended", default=False)


@contextmanager
def suspend_all_reduce() -> Iterator[None]:
    """Make `all_reduce_mean` skip its communication, for trial steps. A trace or a CUDA graph still records it."""
    token = _all_reduce_suspended.set(True)
    try:
        yield
    finally:
        _all_reduce_suspended.reset(token)


@torch.library.custom_op("fastadv::all_reduce_mean", mutates_args=())
def _all_reduce_mean(values: Tensor) -> Tensor:
    """A custom operator, so that tracing and compiling treat it as opaque."""
    mean = values / dist.get_world_size()
    if not _all_reduce_suspended.get() or (values.is_cuda and torch.cuda.is_current_stream_capturing()):
        dist.all_reduce(mean)
    return mean


_all_reduce_mean.register_fake(lambda values: torch.empty_like(values))


@dataclass(frozen=True)
class DistributedContext:
    """Every method is a collective: all ranks must call it, in the same order."""

    rank: int = 0
    world_size: int = 1
    host_group: Any = None
    """A gloo process group, so that decisions on the host never wait for a GPU."""

    @property
    def is_primary(self) -> bool:
        return self.rank == 0

    def all_gather[Result](self, value: Result) -> list[Result]:
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        dist.all_gather_object(values, value, self.host_group)
        return values

    def all_reduce_max(self, *numbers: int) -> list[int]:
        if self.world_size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        dist.all_reduce(values, dist.ReduceOp.MAX, self.host_group)
        return values.tolist()

    def run_on_all(self, function: Callable[[], Any] | None) -> list[Any]:
        """Return each rank's result. An expected error on one rank is raised on all, so that none is left waiting."""
        try:
            local_result = function() if function else None
        except (InputError, OSError, torch.OutOfMemoryError) as error:
            local_result = error
        results = self.all_gather(local_result)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    def run_on_primary[Result](self, function: Callable[[], Result]) -> Result:
        return self.run_on_all(function if self.is_primary else None)[0]

    def run_once_per_node(self, function: Callable[[], None]) -> None:
        if self.world_size > 1:
            self.run_on_all(function if os.environ.get("LOCAL_RANK", "0") == "0" else None)

    def map_shards[Result](self, row_count: int, function: Callable[[slice], Result]) -> list[Result]:
        """Split `row_count` rows among the ranks, and return the results of all non-empty shards in order."""
        boundaries = [row_count * rank // self.world_size for rank in range(self.world_size + 1)]
        shards = list(map(slice, boundaries[:-1], boundaries[1:]))
        local_shard = shards[self.rank]
        is_empty = local_shard.start == local_shard.stop
        results = self.run_on_all(None if is_empty else functools.partial(function, local_shard))
        return [result for shard, result in zip(shards, results, strict=True) if shard.start < shard.stop]

    def require_distinct_devices(self, device: torch.device) -> None:
        """NCCL cannot connect two ranks on one GPU."""
        if device.type != "cuda":
            return
        uuids = self.all_gather(str(torch.cuda.get_device_properties(device).uuid))
        require(
            len(set(uuids)) == len(uuids),
            f"{len(uuids)} ranks share {len(set(uuids))} GPU(s). Set torchrun's --nproc-per-node to the number of "
            "GPUs, and leave out --device cuda:N.",
        )

    def all_reduce_mean(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """One flat all-reduce, which is simpler to capture than a hook for each tensor."""
        if self.world_size == 1:
            return list(tensors)
        flat_mean = _all_reduce_mean(torch.cat([tensor.flatten() for tensor in tensors]))
        chunks = flat_mean.split([tensor.numel() for tensor in tensors])
        return [chunk.view(tensor.shape) for chunk, tensor in zip(chunks, tensors, strict=True)]

    @torch.no_grad()
    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite `tensors` with the primary's."""
        if self.world_size == 1:
            return
        for tensor in tensors:
            contiguous = tensor.detach().contiguous()
            dist.broadcast(contiguous, 0)
            tensor.copy_(contiguous)


SINGLE_PROCESS = DistributedContext()
_current_context: ContextVar[DistributedContext] = ContextVar("distributed_context", default=SINGLE_PROCESS)


def get_distributed_context() -> DistributedContext:
    return _current_context.get()


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def _join_process_group() -> DistributedContext:
    if not dist.is_initialized():
        backend = "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
            backend = "cpu:gloo,cuda:nccl"
        dist.init_process_group(backend)
        atexit.register(_destroy_process_group)
    host_group = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
    return DistributedContext(dist.get_rank(), dist.get_world_size(), host_group)


@contextmanager
def init_distributed(enabled: bool = True) -> Iterator[DistributedContext]:
    """Make `get_distributed_context` span every process of the launch, and silence all but the primary."""
    is_launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1
    context = _join_process_group() if enabled and is_launched else SINGLE_PROCESS
    token = _current_context.set(context)
    was_quiet = console.quiet
    console.quiet = was_quiet or not context.is_primary
    try:
        yield context
    finally:
        console.quiet = was_quiet
        _current_context.reset(token)
