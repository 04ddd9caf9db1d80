"""A cached result is reused only while everything that determines it is unchanged."""

import json
from dataclasses import asdict, replace

import pytest
import torch
from torch import nn

import fastadv
from fastadv.evaluation.api import open_task
from fastadv.evaluation.cache_key import CacheKey
from fastadv.evaluation.progress_cache import ProgressCache
from fastadv.evaluation.saved_results import is_current, read_evaluation
from tests.helpers import build_tiny_cnn, make_random_dataset

OPTIONS = {"eps": 0.1, "attack": "pgd"}


def compute_key(model=None, data=None, source=None, **options):
    with open_task(None, data or make_random_dataset(20), model or build_tiny_cnn(), source, OPTIONS | options) as task:
        return task.compute_cache_key()


def build_softplus_cnn():
    model = build_tiny_cnn()
    model[2] = nn.Softplus()
    return model


def build_relabeled_dataset():
    data = make_random_dataset(20)
    return replace(data, labels=data.labels.roll(1))


CHANGES = {
    "weights": lambda: compute_key(build_tiny_cnn(seed=1)),
    "code": lambda: compute_key(build_softplus_cnn()),
    "data": lambda: compute_key(data=build_relabeled_dataset()),
    "source": lambda: compute_key(source=build_tiny_cnn()),
    "eps": lambda: compute_key(eps=0.2),
    "steps": lambda: compute_key(steps=41),
    "seed": lambda: compute_key(seed=1),
    "attack version": lambda: replace(compute_key(), attack_version=1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_key_changes(name):
    assert not compute_key().matches(CHANGES[name]())


def test_key_depends_on_resolved_settings_and_survives_json():
    stored = json.loads(json.dumps(asdict(compute_key(steps=40, batch_size=7, limit=20))))
    assert compute_key().matches(CacheKey.from_dict(stored))


def test_saved_result_is_stale_after_a_change_of_code():
    data = make_random_dataset(20)
    result = fastadv.evaluate(build_tiny_cnn(), data, limit=12, **OPTIONS)
    with open_task(None, data, build_tiny_cnn(), None, {"eps": 0.1}) as task:
        assert is_current(result, task)
        assert not is_current(replace(result, provenance={}), task)
    with open_task(None, data, build_softplus_cnn(), None, {"eps": 0.1}) as task:
        assert not is_current(result, task)


def test_damaged_entries_are_computed_again(tmp_path):
    cache = ProgressCache(compute_key())
    cache.get_or_compute("stage", lambda _checkpoint: {"value": torch.tensor(1)})
    cache.save()
    assert cache.get_or_compute("stage", lambda _checkpoint: {"value": torch.tensor(2)})["value"] == 1
    (cache.directory / "stage.safetensors").write_bytes(b"")
    assert cache.get_or_compute("stage", lambda _checkpoint: {"value": torch.tensor(3)})["value"] == 3
    (tmp_path / "result.json").write_text('{"suite": ')
    assert read_evaluation(tmp_path / "result.json") is None
