"""Writes a run's model for deployment, and keeps the file only if it answers as the model does."""

import io
import json
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from fastadv.atomic_io import require_new_file, write_atomically
from fastadv.attacks.functional import pgd
from fastadv.console import log_info
from fastadv.data.preprocessor import describe_preprocessing
from fastadv.errors import InputError, make_unknown_choice_error, require, summarize_error
from fastadv.evaluation.target_config import TargetConfig
from fastadv.evaluation.target_data import load_test_set, require_input_shape
from fastadv.instrumentation.module_state import preserve_module_state, preserve_rng_and_device
from fastadv.models.function_module import Model, to_module
from fastadv.models.preprocessing import NormalizedModel
from fastadv.run_directory import Run

Format = Literal["onnx", "pt2"]
Runner = Callable[[Tensor], Tensor]
_CHECK_IMAGE_COUNT = 16
_TOLERANCE = 1e-3
"""Of the largest logit, or of 1 if that is more."""


@dataclass(frozen=True)
class Export:
    path: Path
    format: str
    classes: list[str]
    largest_error: float
    """Between the logits of the reloaded file and of the model, on clean and adversarial images."""


@contextmanager
def _silence_exporter_logs() -> Iterator[None]:
    previous = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)


def _export_program(model: NormalizedModel) -> torch.export.ExportedProgram:
    program = torch.export.export(
        model, (torch.rand(2, *model.shape),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
    for node in list(program.graph.nodes):
        if (
            "dropout" in str(node.target)
            and node.op == "call_function"
            and node.args[2:] == (False,)
            and not any(user.op == "output" for user in node.users)
        ):
            node.replace_all_uses_with(node.args[0])
            program.graph.erase_node(node)
    program.graph_module.recompile()
    return program


def _serialize_pt2(model: NormalizedModel, metadata: dict[str, str]) -> tuple[bytes, Runner]:
    content = io.BytesIO()
    torch.export.save(_export_program(model), content, extra_files=metadata)
    return content.getvalue(), torch.export.load(io.BytesIO(content.getvalue())).module()


def _serialize_onnx(model: NormalizedModel, metadata: dict[str, str]) -> tuple[bytes, Runner]:
    import onnxruntime

    names: dict[str, Any] = {"input_names": ["images"], "output_names": ["logits"], "dynamic_shapes": ({0: "batch"},)}
    exported = torch.onnx.export(_export_program(model), verbose=False, **names)
    assert exported is not None
    exported.model.metadata_props.update(metadata)
    for node in exported.model.graph.all_nodes():
        node.metadata_props.clear()  # Stack traces would give away paths of the user's machine.
    content = exported.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: torch.from_numpy(session.run(None, {"images": images.contiguous().numpy()})[0])


def _load_check_images(run: Run, model: NormalizedModel, data: Any) -> Tensor:
    try:
        test_set, _ = load_test_set(run, model, data, TargetConfig(), model.shape, _CHECK_IMAGE_COUNT)
        require_input_shape(test_set, model.shape)
        return test_set[:_CHECK_IMAGE_COUNT].to_batch().images
    except InputError:
        if data is not None:
            raise
        log_info("The run's test images are not at hand, so the export is checked on random ones.")
        return torch.rand(_CHECK_IMAGE_COUNT, *model.shape, generator=torch.Generator().manual_seed(0))


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    format: Format | None = None,
    model: str | Model | None = None,
    data: Any = None,
    checkpoint: str = "best",
) -> Export:
    """The file takes float32 NCHW pixels in [0, 1], in batches of any size. `format` defaults to `out`'s suffix."""
    opened_run = Run.open(run)
    writers = {"onnx": _serialize_onnx, "pt2": _serialize_pt2}
    suffix = Path(out or "").suffix[1:].lower()
    selected = format or (suffix if suffix in writers else "onnx")
    if selected not in writers:
        raise make_unknown_choice_error("format", selected, writers)
    path = Path(out).expanduser() if out else opened_run.path / f"model.{selected}"
    require(suffix == selected or suffix not in writers, f"{path} is named as {suffix}, but --format is {selected}.")
    require_new_file(path)
    has_onnx = all(map(find_spec, ("onnx", "onnxscript", "onnxruntime")))
    require(selected != "onnx" or has_onnx, "ONNX export needs an extra: pip install 'fastadv[onnx]'.")

    module = to_module(model) if callable(model) else model
    with preserve_module_state(module), preserve_rng_and_device(module):
        loaded = opened_run.load(module, checkpoint).cpu()
        config = opened_run.config
        metadata = {"classes": loaded.classes, "shape": loaded.shape, "eps": config["eps"], "norm": config["norm"]}
        metadata["preprocessing"] = describe_preprocessing(loaded.shape, loaded.white_level)
        try:
            with _silence_exporter_logs():
                content, reloaded = writers[selected](
                    loaded, {key: json.dumps(value) for key, value in metadata.items()}
                )
        except Exception as error:  # Someone's model can defeat an exporter in any way.
            raise InputError(f"This model cannot be exported as {selected}: {summarize_error(error)}") from error
        clean = _load_check_images(opened_run, loaded, data)
        with torch.no_grad():
            adversarial = pgd(loaded, clean, loaded(clean).argmax(1), eps=config["eps"], norm=config["norm"], steps=10)
            images = torch.cat([clean, adversarial])
            expected = loaded(images)
            errors = [(reloaded(images[:n]) - expected[:n]).abs().max() for n in (1, len(images))]
    largest_error = torch.stack(errors).max().item()
    tolerance = _TOLERANCE * max(1.0, expected.abs().max().item())
    require(
        largest_error <= tolerance,
        f"Logits are off by {largest_error:.2g}, so the export was not written. Is the model random?",
    )
    write_atomically(path, content)
    log_info(
        f"Reloaded, it matches the model within {largest_error:.1e} "
        f"on {len(clean)} clean and {len(clean)} adversarial images."
    )
    return Export(path, selected, loaded.classes, largest_error)
