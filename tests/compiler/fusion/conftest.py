import pytest

from fastadv.compiler.fusion import convolution_patterns
from fastadv_kernels import cast_tensors, channel_sums, fixed_batch_norm, max_pool
from fastadv_kernels.dispatch import round_up_to_power_of_two
from fastadv_kernels.implicit_gemm import Tile


@pytest.fixture
def large_tiles(monkeypatch, triton_device):
    """The interpreter's time goes by the number of tiles. tests/kernels covers the tiles that a GPU uses."""

    def make_tiles(tiles, row_count, column_count):
        rows, columns = (max(16, round_up_to_power_of_two(size)) for size in (row_count, column_count))
        return [Tile(min(1024, rows), min(512, columns), 256, 4, 1)]

    if triton_device.type == "cpu":
        monkeypatch.setattr(convolution_patterns, "shortlist_tiles", make_tiles)
        monkeypatch.setattr(convolution_patterns, "list_stem_tiles", lambda _: [Tile(256, 16, 512, 4, 1)])
        monkeypatch.setattr(cast_tensors, "_TILE_SIZE", 2**17)
        monkeypatch.setattr(channel_sums, "_BLOCK_CHANNELS", 256)
        monkeypatch.setattr(max_pool, "BLOCK_SIZE", 2**14)
        monkeypatch.setattr(fixed_batch_norm, "BLOCK_SIZE", 2**14)
