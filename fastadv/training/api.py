"""`fastadv.train`, `fastadv.resume` and `fastadv.load`."""

import os
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from fastadv import methods
from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.compiler.fusion.api import limit_tuning
from fastadv.console import log_info
from fastadv.device import enable_autotuning
from fastadv.distributed import get_distributed_context, init_distributed
from fastadv.errors import InputError, Interrupted, require
from fastadv.instrumentation.module_state import fork_rng, preserve_rng_and_device
from fastadv.methods import Method
from fastadv.methods.user_method import get_short_name
from fastadv.models.factory import IN_MEMORY, is_user_code
from fastadv.models.function_module import to_module
from fastadv.models.preprocessing import NormalizedModel
from fastadv.run_directory import Run, read_config, require_empty_directory, require_explicit_model
from fastadv.training import auxiliary_runs
from fastadv.training.checkpoint import require_unedited_config
from fastadv.training.engine_factory import build_engine, select_training_execution
from fastadv.training.method_selection import TRAIN_REMEDY, get_recorded_method
from fastadv.training.setup import Job, prepare_job
from fastadv.training.summary import log_config, log_summary
from fastadv.training.trainer import Callback, Trainer
from fastadv.types import Shape

StrPath = str | os.PathLike[str]
_AUTO_OPTIONS_WHEN_UNRECORDED: dict[str, Any] = {"reuse_perturbation": False, "loss_exponent": 0.0}


class _Arguments(NamedTuple):
    """What the caller passed that a config file cannot supply, since it is code or is in memory."""

    method: str | Method | None
    model: str | nn.Module | None
    data: Any
    extra_data: Any


class _RecordedConfig(NamedTuple):
    method: str | Method | None
    """The caller's, or else the built-in method that the file names."""
    method_name: str | None
    data_fingerprint: str | None
    network_shape: list[int] | None
    options: dict[str, Any]


def _read_recorded_config(path: Path, arguments: _Arguments, remedy_template: str) -> _RecordedConfig:
    options = read_config(path)
    method = arguments.method or get_recorded_method(options, path, remedy_template)
    require_explicit_model(str(options.get("model", "")), arguments.model, path)
    for name in ("data", "extra_data"):
        require(
            getattr(arguments, name) is not None or options.get(name) != IN_MEMORY,
            f"{path} was made with {name} in memory. Pass {name}=... again.",
        )
    method_name = options.pop("method", None)
    data_fingerprint = options.pop("data_fingerprint", None)
    network_shape = options.pop("network_shape", None)
    if method_name == "auto" and data_fingerprint:
        # A run records every option, so one that its file lacks did not exist, and must not take the recipe's value.
        options = _AUTO_OPTIONS_WHEN_UNRECORDED | options
    return _RecordedConfig(method, method_name, data_fingerprint, network_shape, options)


def _validate_callbacks(callbacks: Iterable[Callback] | None) -> list[Callback]:
    require(isinstance(callbacks, Iterable | None), f"callbacks must be a list of functions, not {callbacks!r}.")
    functions = list(callbacks or ())
    for function in functions:
        require(callable(function), f"callbacks must be a list of functions, but holds {function!r}.")
    return functions


def _format_resume_command(run: Run, job: Job) -> str:
    is_imported_method = ":" in job.method_name
    is_method_object = not is_imported_method and job.method_name not in methods.METHODS
    if IN_MEMORY in (job.config.model, job.config.data, job.config.extra_data) or is_method_object:
        return f"fastadv.resume({str(run.path)!r}, ...), passing the same objects as to fastadv.train"
    command = run.resume_command
    if is_imported_method:
        command += f" --method {shlex.quote(job.method_name)}"
    if is_user_code(job.config.model):
        command += f" --model {shlex.quote(job.config.model)}"
    if get_distributed_context().world_size > 1:
        return f"torchrun (with the same options) -m {command}"
    return command


@contextmanager
def _add_resume_hint(run: Run, job: Job) -> Iterator[None]:
    command = _format_resume_command(run, job)
    try:
        yield
    except KeyboardInterrupt as interrupt:
        raise Interrupted.from_interrupt(interrupt, f"Stopped. Continue with: {command}") from None
    except OSError as error:
        error.add_note(f"The last checkpoint is intact. When the error is fixed, continue with: {command}")
        raise


@contextmanager
def _discard_on_setup_error(run: Run) -> Iterator[None]:
    """An OSError keeps the run, since it can be resumed once the disk has space."""
    try:
        yield
    except Exception as error:
        if get_distributed_context().is_primary and not isinstance(error, OSError):
            run.discard_if_unstarted()
        raise


def _train_auxiliary_run(job: Job, run_directory: Path, options: Mapping[str, Any]) -> Run:
    log_info(f"First, the {run_directory.name}.", "bold")
    objects = auxiliary_runs.get_auxiliary_objects(job, options)
    if get_distributed_context().run_on_primary(Run(run_directory).config_path.exists):
        return resume(run_directory, method=options.get("method"), **objects)
    return train(out=run_directory, **{**auxiliary_runs.get_inherited_options(job, options), **objects, **options})


def _run_job(
    job: Job,
    run: Run,
    execution: ExecutionConfig,
    given_models: dict[str, NormalizedModel],
    callbacks: Sequence[Callback],
    start_time: float,
) -> None:
    setup_seconds = time.perf_counter() - start_time
    models = dict(given_models)
    auxiliary_seconds = 0.0
    with _add_resume_hint(run, job):
        # Loading a model draws random numbers, which must not change how the method's own modules are initialized.
        with fork_rng(job.device):
            for name, options in job.frozen_runs.items():
                if isinstance(options, Mapping):
                    auxiliary_run = _train_auxiliary_run(job, run.path / name, options)
                    models[name] = auxiliary_runs.load_frozen_model(auxiliary_run, job)
                    auxiliary_seconds += auxiliary_run.summary["train_seconds"]
        engine_start_time = time.perf_counter()
        with closing(build_engine(job, execution, [models[name] for name in job.frozen_runs])) as engine:
            trainer = Trainer(
                job,
                engine,
                run,
                transfer_sources=[models[path] for path in job.config.probe_source or ()],
                callbacks=callbacks,
                setup_seconds=setup_seconds + time.perf_counter() - engine_start_time,
                auxiliary_seconds=auxiliary_seconds,
            )
            trainer.train()
    job.model.eval()


def train(
    method: str | Method | None = None,
    *,
    model: str | nn.Module | None = None,
    data: Any = None,
    extra_data: Any = None,
    out: StrPath | None = None,
    config: StrPath | None = None,
    callbacks: Iterable[Callback] | None = None,
    **options: Any,
) -> Run:
    """Train a model and write a run directory. Check `run.summary["status"]`: ok, collapsed or failed.

    `options` are the command line's flags, with underscores. They override `config`, which overrides the preset.
    `data` is a name, a path, `(images, labels)`, a Dataset, a DataLoader, or a dict of those under train, val and test.
    A module given as `model` is trained in place, and ends with the best weights, in eval mode.
    `extra_data` takes the forms of `data`. Each of `callbacks` is called with each line of metrics.jsonl, as a dict.
    """
    start_time = time.perf_counter()
    callbacks = _validate_callbacks(callbacks)
    model = to_module(model) if callable(model) else model
    output_directory = None if out is None else Path(out).expanduser()
    recorded = _RecordedConfig(method, None, None, None, {})
    if config is not None:
        arguments = _Arguments(method, model, data, extra_data)
        recorded = _read_recorded_config(Path(config).expanduser(), arguments, TRAIN_REMEDY)
    method = recorded.method
    if method is None:
        raise InputError(f"Name a method: {', '.join(methods.METHODS)}.")
    with init_distributed() as distributed_context, preserve_rng_and_device(model):
        if output_directory:
            distributed_context.run_on_primary(lambda: require_empty_directory(output_directory))
        job = prepare_job(method, model, data, options, recorded.options, extra_data=extra_data)
        log_config(job)
        with enable_autotuning(job.device), limit_tuning(job.device, job.estimate_flops):
            given_models = auxiliary_runs.load_given_models(job)
            execution = select_training_execution(job)
            data_name = "data" if job.config.data == IN_MEMORY else Path(job.config.data).stem
            run_name = f"{get_short_name(job.method_name)}-{data_name}"
            run = distributed_context.run_on_primary(
                lambda: Run.create(output_directory, run_name, job.serialize_config())
            )
            with run.acquire_lock(), _discard_on_setup_error(run):
                _run_job(job, run, execution, given_models, callbacks, start_time)
        distributed_context.run_on_primary(lambda: log_summary(run))
    return run


def _resume_job(run: Run, arguments: _Arguments, callbacks: Sequence[Callback], start_time: float) -> None:
    recorded = _read_recorded_config(run.config_path, arguments, "fastadv resume RUN --method {}")
    run.require_resumable()
    if run.checkpoint_path.exists():
        require_unedited_config(run)
        # The checkpoint replaces the initial weights, whose file may be gone.
        recorded.options.pop("weights", None)
    network_shape = cast(Shape, tuple(recorded.network_shape)) if recorded.network_shape else None
    job = prepare_job(
        recorded.method or str(recorded.method_name),
        arguments.model,
        arguments.data,
        {},
        recorded.options,
        extra_data=arguments.extra_data,
        data_fingerprint=recorded.data_fingerprint,
        test_files=run.test_files,
        network_shape=network_shape,
    )
    require(
        get_short_name(job.method_name) == get_short_name(str(recorded.method_name)),
        f"{run.path} was trained with {recorded.method_name}, not {job.method_name}.",
    )
    require(
        job.data_fingerprint == recorded.data_fingerprint,
        f"The data has changed since {run.path} began. Restore it, or start a new run.",
    )
    log_config(job)
    with enable_autotuning(job.device), limit_tuning(job.device, job.estimate_flops):
        execution = select_training_execution(job)
        _run_job(job, run, execution, auxiliary_runs.load_given_models(job), callbacks, start_time)


def resume(
    run: StrPath,
    *,
    model: str | nn.Module | None = None,
    data: Any = None,
    extra_data: Any = None,
    method: str | Method | None = None,
    callbacks: Iterable[Callback] | None = None,
) -> Run:
    """Continue a stopped run. Pass again whichever of the model, data and method were your own objects or code."""
    start_time = time.perf_counter()
    callbacks = _validate_callbacks(callbacks)
    model = to_module(model) if callable(model) else model
    opened_run = Run.open(run)
    with init_distributed() as distributed_context, opened_run.acquire_lock():
        if distributed_context.run_on_primary(opened_run.summary_path.exists):
            log_info("This run has already finished.")
        else:
            with preserve_rng_and_device(model):
                _resume_job(opened_run, _Arguments(method, model, data, extra_data), callbacks, start_time)
        distributed_context.run_on_primary(lambda: log_summary(opened_run))
    return opened_run


def load(run: StrPath, *, model: str | nn.Module | None = None, checkpoint: str = "best") -> NormalizedModel:
    """Return a run's model in eval mode. It takes float32 NCHW pixels in [0, 1].

    A run on your own code needs `model` again; a module given there receives the weights.
    """
    with torch.random.fork_rng([]):
        return Run.open(run).load(model, checkpoint)
