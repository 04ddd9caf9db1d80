"""Caches the finished stages and the running attack, so that the same command resumes after an interruption."""

import contextlib
import shutil
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from fastadv.atomic_io import get_cache_directory
from fastadv.attacks.checkpoint import AttackCheckpoint, CheckpointStore
from fastadv.console import log_info, log_warning
from fastadv.errors import InputError
from fastadv.evaluation.cache_key import CacheKey
from fastadv.models.weights import read_tensors, save_tensors

StageRecord = dict[str, Tensor]
_MIN_SAVE_INTERVAL_SECONDS = 5.0
_MAX_SAVE_TIME_FRACTION = 0.02
"""The state of an attack on photographs can take seconds to write."""


class ProgressCache:
    def __init__(self, cache_key: CacheKey) -> None:
        self.directory = get_cache_directory("evaluations") / cache_key.digest
        self._cache_key = cache_key
        self._unsaved_records: dict[str, StageRecord] = {}
        self._checkpoints: dict[str, CheckpointStore] = {}
        self._next_save_time = time.monotonic() + _MIN_SAVE_INTERVAL_SECONDS
        self._has_logged_resume = False

    def _get_path(self, name: str) -> Path:
        return self.directory / f"{name}.safetensors"

    def _read_record(self, name: str) -> StageRecord | None:
        """Return None if the entry is absent, damaged or stale."""
        try:
            record, metadata = read_tensors(self._get_path(name))
        except InputError:
            return None
        if not self._cache_key.matches(CacheKey.from_dict(metadata)):
            return None
        if not self._has_logged_resume:
            log_info("Continuing an interrupted evaluation.")
            self._has_logged_resume = True
        return record

    def get_or_compute(self, name: str, compute: Callable[[AttackCheckpoint], StageRecord]) -> StageRecord:
        if record := self._read_record(name):
            return record
        checkpoint_name = f"{name}-checkpoint"
        store = CheckpointStore(self._read_record(checkpoint_name) or {}, self._save_if_due)
        self._checkpoints = {checkpoint_name: store}
        record = {key: value.cpu() for key, value in compute(AttackCheckpoint(store)).items()}
        self._unsaved_records[name] = record
        self._checkpoints = {}
        if self._get_path(checkpoint_name).exists():
            self.save()
            with contextlib.suppress(OSError):
                self._get_path(checkpoint_name).unlink()
        self._save_if_due()
        return record

    def _save_if_due(self) -> None:
        if time.monotonic() > self._next_save_time:
            self.save()

    def save(self) -> None:
        start_time = time.monotonic()
        checkpoints = {name: store.tensors for name, store in self._checkpoints.items() if store.tensors}
        try:
            for name, record in (self._unsaved_records | checkpoints).items():
                self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
                save_tensors(self._get_path(name), record, asdict(self._cache_key))
        except OSError as error:
            log_warning(f"Cannot save progress, so an interruption would lose it: {error}")
        self._unsaved_records = {}
        end_time = time.monotonic()
        interval = max(_MIN_SAVE_INTERVAL_SECONDS, (end_time - start_time) / _MAX_SAVE_TIME_FRACTION)
        self._next_save_time = end_time + interval

    def discard(self) -> None:
        shutil.rmtree(self.directory, ignore_errors=True)
