"""Inspects image files in parallel, and reports those that cannot be read."""

import numpy as np

from fastadv.console import log_info, log_warning
from fastadv.data.decoding import (
    METADATA_DTYPE,
    UINT16_MAX,
    ImageMetadata,
    ImageTooLargeError,
    get_thread_count,
    inspect_image,
    map_in_threads,
)
from fastadv.data.embedded_files import ImagePath
from fastadv.distributed import get_distributed_context
from fastadv.errors import InputError, require

_MAX_LISTED_ERRORS = 20
_MIN_LOGGED_FILE_COUNT = 20_000
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_UNREADABLE = ImageMetadata(height=0, width=0, checksum=0, content_hash=0, needs_transcoding=False)


def _inspect_shard(paths: np.ndarray, *, skip_corrupt: bool) -> tuple[np.ndarray, dict[str, str]]:
    errors: dict[str, str] = {}

    def inspect_file(path: ImagePath) -> ImageMetadata:
        try:
            return inspect_image(path)
        except InputError as error:
            if isinstance(error, ImageTooLargeError) and not skip_corrupt:
                raise InputError(f"{path}: {error}. Scale it down, or pass --skip-corrupt.") from None
            errors[str(path)] = str(error)
            return _UNREADABLE

    return np.array(map_in_threads(inspect_file, paths.tolist(), get_thread_count()), METADATA_DTYPE), errors


def inspect_files(paths: np.ndarray, *, skip_corrupt: bool) -> np.ndarray:
    """Return one metadata record per path. A skipped file has height 0."""
    if len(paths) > _MIN_LOGGED_FILE_COUNT:
        log_info(f"Checking {len(paths):,} image files.")
    shards = get_distributed_context().map_shards(
        len(paths), lambda indices: _inspect_shard(paths[indices], skip_corrupt=skip_corrupt)
    )
    errors = sorted(f"  {path}: {reason}" for _, shard_errors in shards for path, reason in shard_errors.items())
    if errors:
        error_list = "\n".join(errors[:_MAX_LISTED_ERRORS])
        if len(errors) > _MAX_LISTED_ERRORS:
            error_list += f"\n  and {len(errors) - _MAX_LISTED_ERRORS:,} more"
        remedy = "Repair or remove them, or pass --skip-corrupt."
        require(skip_corrupt, f"{len(errors):,} image file(s) cannot be read. {remedy}\n{error_list}")
        log_warning(f"Skipping {len(errors):,} image file(s) that cannot be read:\n{error_list}")
    return np.concatenate([metadata for metadata, _ in shards])


def infer_white_level(metadata: np.ndarray) -> int:
    """Return the 16-bit value that maps to white: the maximum of the smallest bit depth that fits all the files."""
    max_value = int(metadata["max_16_bit_value"].max())
    bit_depth = next(depth for depth in _BIT_DEPTHS if max_value < 2**depth)
    if max_value == 0 or bit_depth == 16:
        return UINT16_MAX
    require(
        not metadata["is_16_bit_color"].any(),
        f"The 16-bit color PNGs use only {bit_depth} bits and would be read as nearly black. "
        "Rescale them to 8 bits or to the full 16-bit range.",
    )
    white_level = 2**bit_depth - 1
    log_info(
        f"The 16-bit images reach only {max_value:,}, so they are read as {bit_depth}-bit: white is {white_level:,}."
    )
    return white_level
