"""The DALI pipeline: decode, crop, resize and flip. Without a GPU, the same graph runs on the CPU."""

import io
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nvidia.dali import Pipeline, fn, types
from PIL import Image
from torch import Tensor

from fastadv.data.decoding import DecodeRequest, decode_image, get_thread_count, map_in_threads
from fastadv.data.embedded_files import read_file
from fastadv.errors import InputError, summarize_error

_MAX_CHUNK_SIZE = 256
_MAX_CHUNK_BYTES = 2**29
"""Bounds the pixels that are decoded at once, at source resolution."""


class _PipelineInput(NamedTuple):
    encoded: np.ndarray
    window_start: np.ndarray
    """With `window_shape`, the region to decode, in (y, x) order."""
    window_shape: np.ndarray
    roi_start: np.ndarray
    """With `roi_end`, the region to resize, relative to the window."""
    roi_end: np.ndarray
    flip: np.ndarray


class _PipelineError(InputError):
    pass


def _build_input(request: DecodeRequest) -> _PipelineInput:
    if request.metadata.needs_transcoding or request.resize_rule:
        # Pillow also crops, resizes and flips, so that no full-resolution bitmap is queued.
        bitmap = io.BytesIO()
        Image.fromarray(decode_image(request)).save(bitmap, "BMP")
        encoded = np.frombuffer(bitmap.getvalue(), np.uint8)
        metadata = request.metadata._replace(height=request.size[0], width=request.size[1])
        request = request._replace(metadata=metadata, box=(0, 0, *request.size), flip=False)
    else:
        try:
            encoded = np.frombuffer(read_file(request.path), np.uint8)
        except OSError as error:
            raise InputError(f"{request.path} was modified or deleted: {summarize_error(error)}") from error
    box_start, box_end = np.reshape(request.box, (2, 2))
    # The antialiasing filter reads up to one output pixel beyond the box.
    margin = np.ceil((box_end - box_start) / request.size) + 1
    window_start = np.maximum(box_start - margin, 0)
    window_end = np.minimum(box_end + margin, (request.metadata.height, request.metadata.width))
    return _PipelineInput(
        encoded=encoded,
        window_start=window_start.astype(np.int32),
        window_shape=(window_end - window_start).astype(np.int32),
        roi_start=(box_start - window_start).astype(np.float32),
        roi_end=(box_end - window_start).astype(np.float32),
        flip=np.array(request.flip, np.int32),
    )


def _build_inputs(requests: Sequence[DecodeRequest]) -> list[Any]:
    inputs = map_in_threads(_build_input, requests, get_thread_count())
    return [list(column) for column in zip(*inputs, strict=True)]


def _create_pipeline(batch_size: int, device: torch.device) -> Pipeline:
    device_id = device.index if device.type == "cuda" else None
    return Pipeline(batch_size, get_thread_count(), device_id, exec_dynamic=True)


def _run_pipeline(pipeline: Pipeline, device: torch.device) -> Iterator[Tensor]:
    while True:
        try:
            (output,) = pipeline.run(torch.cuda.current_stream() if device.type == "cuda" else None)
        except StopIteration:
            return
        except RuntimeError as error:
            details = [line for line in str(error).splitlines() if line.strip()][:4]
            raise _PipelineError(f"DALI failed: {' '.join(details)} Try --loader torch.") from error
        yield torch.from_dlpack(output.as_tensor())


def transfer_batches(batches: Iterable[np.ndarray], batch_size: int, device: torch.device) -> Iterator[Tensor]:
    """Prefetch decoded NHWC `batches` to `device`."""
    with _create_pipeline(batch_size, device) as pipeline:
        backend = "gpu" if device.type == "cuda" else "cpu"
        pipeline.set_outputs(fn.external_source(iter(batches), layout="HWC", device=backend))
    return _run_pipeline(pipeline, device)


def _decode_chunks(
    chunks: Iterable[Sequence[DecodeRequest]], size: tuple[int, int], device: torch.device
) -> Iterator[Tensor]:
    with _create_pipeline(_MAX_CHUNK_SIZE, device) as pipeline:
        outputs = fn.external_source(map(_build_inputs, chunks), num_outputs=len(_PipelineInput._fields))
        encoded, window_start, window_shape, roi_start, roi_end, flips = outputs
        images = fn.decoders.image_slice(
            encoded,
            start=window_start,
            shape=window_shape,
            axis_names="HW",
            device="mixed" if device.type == "cuda" else "cpu",
            output_type=types.RGB,
            adjust_orientation=False,
            jpeg_fancy_upsampling=True,
        )
        images = fn.resize(images, size=[float(length) for length in size], roi_start=roi_start, roi_end=roi_end)
        pipeline.set_outputs(fn.flip(images, horizontal=flips))
    return _run_pipeline(pipeline, device)


def _require_decodable(requests: Iterable[DecodeRequest], device: torch.device) -> None:
    """Decode one file at a time, since DALI's errors do not name the file."""
    for request in requests:
        try:
            list(_decode_chunks([[request]], request.size, device))
        except _PipelineError as error:
            raise InputError(f"Cannot decode {request.path}. {error}") from error


def choose_chunk_size(metadata: np.ndarray) -> int:
    mean_bytes = 3 * np.mean(metadata["height"] * metadata["width"])
    return int(np.clip(_MAX_CHUNK_BYTES // mean_bytes, 1, _MAX_CHUNK_SIZE))


def decode_batches(
    batches: Iterable[list[DecodeRequest]], metadata: np.ndarray, size: tuple[int, int], device: torch.device
) -> Iterator[Tensor]:
    """Yield NHWC RGB batches of the files that `metadata` describes. The caller controls order and sharding."""
    chunk_size = choose_chunk_size(metadata)
    pending_chunks: deque[tuple[list[DecodeRequest], bool]] = deque()

    def generate_chunks() -> Iterator[list[DecodeRequest]]:
        for requests in batches:
            for start in range(0, len(requests), chunk_size):
                chunk = requests[start : start + chunk_size]
                pending_chunks.append((chunk, start + chunk_size >= len(requests)))
                yield chunk

    decoded_chunks = []
    try:
        for pixels in _decode_chunks(generate_chunks(), size, device):
            decoded_chunks.append(pixels)
            _, ends_batch = pending_chunks.popleft()
            if ends_batch:
                yield torch.cat(decoded_chunks)
                decoded_chunks.clear()
    except _PipelineError:
        _require_decodable(itertools.chain.from_iterable(chunk for chunk, _ in pending_chunks), device)
        raise
