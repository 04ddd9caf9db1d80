"""Reads a classifier that `torch.export.save` wrote."""

import io
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastadv.console import log_warning
from fastadv.errors import InputError, require, summarize_error
from fastadv.models.exported_graph import (
    METADATA_KEYS,
    ExportedGraph,
    InputSignature,
    parse_export_metadata,
    resolve_image_shape,
    try_rebatching,
)
from fastadv.models.published import PublishedModel

_DATA_ENTRY = re.compile(
    r"archive_format|archive_version|byteorder|\.data/\w+|extra/.+|models/\w+\.json"
    r"|data/weights/weight_\d+|data/constants/tensor_\d+"
)
_PAYLOAD_CONFIG_ENTRY = re.compile(r"data/(weights|constants)/\w+_config\.json")
_SAMPLE_INPUTS_ENTRY = re.compile(r"data/sample_inputs/\w+\.pt")


def _is_plain_entry(archive: Any, name: str) -> bool:
    """Return whether `torch.export.load` reads the entry without running a pickle or a compiled library."""
    if _PAYLOAD_CONFIG_ENTRY.fullmatch(name):
        payloads = json.loads(archive.read_bytes(name))["config"].values()
        return all(
            not payload["use_pickle"] and re.fullmatch(r"(weight|tensor)_\d+", payload["path_name"])
            for payload in payloads
        )
    if not _SAMPLE_INPUTS_ENTRY.fullmatch(name):
        return bool(_DATA_ENTRY.fullmatch(name))
    try:
        if content := archive.read_bytes(name):
            torch.load(io.BytesIO(content), weights_only=True)
    except Exception:  # After any failure here, torch.export.load unpickles the entry without restrictions.
        return False
    return True


def _load_program(path: Path, extra_files: dict[str, str]) -> torch.export.ExportedProgram:
    from torch.export.pt2_archive import PT2ArchiveReader  # A slow import.

    with PT2ArchiveReader(str(path)) as archive:
        names = archive.get_file_names()
        require("archive_format" in names, f"{path} was not written by torch.export.save of torch 2.9 or later.")
        unsafe_names = [name for name in names if not _is_plain_entry(archive, name)]
    require(
        not unsafe_names,
        f"{path} has pickled objects, compiled code or tensors of an absent device ({', '.join(unsafe_names[:3])}), "
        "so it is not loaded. If you trust it, pass torch.export.load(FILE).module() to fastadv.evaluate.",
    )
    log_warning(f"Loading {path} with torch.export.load. A .pt2 graph is code: evaluate only files that you trust.")
    return torch.export.load(path, extra_files=extra_files)


def _read_signature(program: torch.export.ExportedProgram, size: tuple[int, int] | None, path: Path) -> InputSignature:
    input_names = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder") if node.name in input_names]
    require(
        len(input_names) == 1 and inputs and isinstance(inputs[0], Tensor) and inputs[0].is_floating_point(),
        f"{path} must take one float tensor of images, and no other input.",
    )
    dimensions = [length if isinstance(length, int) else None for length in inputs[0].shape]
    shape, is_channels_last = resolve_image_shape(dimensions, size, path)
    min_batch_size = max_batch_size = dimensions[0]
    if min_batch_size is None:
        bounds = program.range_constraints[inputs[0].shape[0].node.expr]
        # torch.export records a lower bound of 2 for an axis that also accepts 1.
        min_batch_size = int(bounds.lower) if bounds.lower > 2 else 1
        max_batch_size = int(bounds.upper) if bounds.upper < torch.iinfo(torch.int32).max else None
    return InputSignature(
        shape=shape,
        is_channels_last=is_channels_last,
        dtype=inputs[0].dtype,
        min_batch_size=min_batch_size,
        max_batch_size=max_batch_size,
    )


def _build_rebatched_graph(program: torch.export.ExportedProgram) -> nn.Module:
    """Return the graph without its input checks, and with the first axis of each reshape inferred."""
    module = program.module()
    aten = torch.ops.aten
    for node in list(module.graph.nodes):
        if node.op == "call_module" and node.target == "_guards_fn":
            module.graph.erase_node(node)
        elif node.target in (aten.view.default, aten.reshape.default, aten._unsafe_view.default) and node.args[1]:
            node.update_arg(1, [-1, *node.meta["val"].shape[1:]])
    return torch.fx.GraphModule(module, module.graph)


def load_pt2_file(path: Path, size: tuple[int, int] | None, device: torch.device) -> PublishedModel:
    """`size` is the image height and width, for a graph that does not fix them."""
    from torch.export.passes import move_to_device_pass

    extra_files = dict.fromkeys(METADATA_KEYS, "")
    try:
        program = _load_program(path, extra_files)
        signature = _read_signature(program, size, path)
        # `Module.to` does not reach the devices in the graph's operator arguments.
        program = move_to_device_pass(program, device)
        network = ExportedGraph(program.module(), signature)
    except InputError:
        raise
    except Exception as error:  # A damaged archive raises many types.
        raise InputError(f"Cannot read {path} as a torch.export program: {summarize_error(error)}") from error
    if signature.min_batch_size == signature.max_batch_size:
        network = try_rebatching(network, lambda: _build_rebatched_graph(program))
    metadata = parse_export_metadata(extra_files, path)
    return PublishedModel(
        network=network,
        shape=signature.shape,
        classes=metadata.classes if metadata else [],
        export_metadata=metadata,
    )
