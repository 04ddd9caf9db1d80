"""Converts an ONNX classifier to a differentiable module, and checks its outputs against ONNX Runtime."""

import copy
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastadv.device import disable_tf32
from fastadv.errors import InputError, require, summarize_error
from fastadv.instrumentation.module_state import get_module_device
from fastadv.models.exported_graph import (
    ExportedGraph,
    InputSignature,
    parse_export_metadata,
    resolve_image_shape,
    try_rebatching,
)
from fastadv.models.published import PublishedModel, import_extra

_INPUT_DTYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
_TOLERANCE = 1e-3
"""Relative to the largest output."""
_HALF_TOLERANCE = 1e-2
_ERROR_LOG_LEVEL = 3
_REMEDY = (
    "Attacks without gradients would overstate its robustness, so it is not evaluated. "
    "Give the original model, or a .pt2 export of it."
)


@dataclass(frozen=True)
class _ConversionCheck:
    path: Path
    session: Any
    signature: InputSignature
    network: nn.Module

    def _run_session(self, images: Tensor) -> list[Tensor]:
        arrays = self.session.run(None, {self.session.get_inputs()[0].name: images.numpy()})
        return list(map(torch.from_numpy, arrays))

    def verify_outputs(self, images: Tensor) -> None:
        """Compare on `images` and on the first of them alone, since a conversion can depend on the batch size."""
        for batch in (images, images[:1]):
            try:
                with torch.enable_grad(), disable_tf32():
                    outputs = self.network(batch.to(get_module_device(self.network), copy=True).requires_grad_())
                pairs = list(zip(outputs, self.signature.run_graph(self._run_session, batch.cpu()), strict=True))
            except Exception as error:  # Each converted operator raises its own types.
                raise InputError(f"{self.path} fails after conversion: {summarize_error(error)} {_REMEDY}") from error
            require(pairs, f"{self.path} has no float output with one row for each image.")
            tolerance = _HALF_TOLERANCE if self.signature.dtype == torch.float16 else _TOLERANCE
            for output, expected in pairs:
                require(output.shape == expected.shape, f"{self.path} converts to another output shape. {_REMEDY}")
                difference = (output.detach().cpu() - expected).abs().max()
                require(
                    difference <= tolerance * expected.abs().max(),
                    f"Converted to PyTorch, {self.path} differs from ONNX Runtime by {difference:.2g}. {_REMEDY}",
                )
            require(any(output.requires_grad for output in outputs), f"{self.path} has no gradient. {_REMEDY}")


def _open_session(path: Path) -> tuple[Any, Any]:
    """Return the session, and the graph with its constants folded: the converter needs weights as initializers."""
    onnx = import_extra("onnx", "onnx")
    onnxruntime = import_extra("onnxruntime", "onnx")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ERROR_LOG_LEVEL
    options.intra_op_num_threads = torch.get_num_threads()
    # Higher levels introduce operators that only ONNX Runtime has.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        with tempfile.TemporaryDirectory() as directory:
            options.optimized_model_filepath = str(Path(directory, "folded.onnx"))
            session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
            folded_model = onnx.load(options.optimized_model_filepath, load_external_data=False)
        onnx.load_external_data_for_model(folded_model, str(path.parent))
    except Exception as error:  # ONNX Runtime's exception types have no common base.
        raise InputError(f"ONNX Runtime cannot load {path}: {summarize_error(error)}") from error
    return session, folded_model


def _read_signature(session: Any, size: tuple[int, int] | None, path: Path) -> InputSignature:
    inputs = session.get_inputs()
    require(
        len(inputs) == 1 and inputs[0].type in _INPUT_DTYPES,
        f"{path} must take one float tensor of images, but takes: {', '.join(item.type for item in inputs)}.",
    )
    dimensions = [length if isinstance(length, int) and length > 0 else None for length in inputs[0].shape]
    shape, is_channels_last = resolve_image_shape(dimensions, size, path)
    return InputSignature(
        shape=shape,
        is_channels_last=is_channels_last,
        dtype=_INPUT_DTYPES[inputs[0].type],
        min_batch_size=dimensions[0] or 1,
        max_batch_size=dimensions[0],
    )


class _BatchReshape(nn.Module):
    """Unlike the converter's Reshape, it reads no shape from a tensor, so it can be traced."""

    def __init__(self, shape: torch.Size) -> None:
        super().__init__()
        self.shape = (-1, *shape[1:]) if shape else ()

    def forward(self, features: Tensor, _shape: Any = None) -> Tensor:
        return features.reshape(self.shape)


def _replace_reshapes(graph: nn.Module, signature: InputSignature) -> nn.Module:
    """Give each reshape of `graph` the output shape of a trial pass, with its first axis inferred."""
    shapes: dict[nn.Module, torch.Size] = {}
    reshapes = {name: layer for name, layer in graph.named_children() if type(layer).__name__ == "Reshape"}
    for layer in reshapes.values():
        layer.register_forward_hook(lambda module, _, output: shapes.update({module: output.shape}))
    signature.run_graph(graph, torch.zeros(2, *signature.shape))
    for name, layer in reshapes.items():
        graph.add_module(name, _BatchReshape(shapes[layer]))
    return graph


def load_onnx_file(path: Path, size: tuple[int, int] | None) -> PublishedModel:
    """`size` is the image height and width, for a graph that does not fix them."""
    converter = import_extra("onnx2pytorch", "onnx")
    # Its operators use deprecated indexing, and would warn in every pass.
    warnings.filterwarnings("ignore", category=UserWarning, module="onnx2pytorch")
    session, folded_model = _open_session(path)
    signature = _read_signature(session, size, path)

    def convert_graph() -> nn.Module:
        with warnings.catch_warnings(action="ignore"):
            return converter.ConvertModel(copy.deepcopy(folded_model)).eval()

    try:
        network = ExportedGraph(convert_graph(), signature)
    except Exception as error:  # An unsupported operator or attribute raises one of many types.
        raise InputError(f"Cannot convert {path} to PyTorch: {summarize_error(error)} {_REMEDY}") from error
    network = try_rebatching(network, lambda: _replace_reshapes(convert_graph(), signature))
    metadata = parse_export_metadata(session.get_modelmeta().custom_metadata_map, path)
    return PublishedModel(
        network=network,
        shape=signature.shape,
        classes=metadata.classes if metadata else [],
        export_metadata=metadata,
        verify_outputs=_ConversionCheck(path, session, signature, network).verify_outputs,
    )
