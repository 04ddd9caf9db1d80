import argparse
import collections
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from fastadv.errors import InputError
from fastadv.models.weight_files import WeightsMetadata, read_weights, resolve_normalization
from fastadv.models.weights import load_weights, save_tensors

CHECKPOINT = Path("weights.pt")
METADATA = WeightsMetadata((1, 8, 8), (3, 16, 16), ["cat", "dog"], (0.28,), (0.35,))


class AttributeDict(dict):
    pass


class FileCreator:
    def __reduce__(self):
        return open, ("marker", "w")


def build_network():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def add_prefix(prefix, network):
    return {prefix + name: tensor for name, tensor in network.state_dict().items()}


def assert_loads(expected_network, key=None):
    network = build_network()
    load_weights(network, read_weights(CHECKPOINT, key).state_dict, CHECKPOINT)
    torch.testing.assert_close(network.state_dict(), expected_network.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod.", "model.", "net._orig_mod.", "a.backbone."])
@pytest.mark.parametrize("key", [None, "state_dict", "weights"])
def test_load_weights_strips_wrapper_prefixes(prefix, key):
    network = build_network()
    state = add_prefix(prefix, network)
    torch.save({"epoch": 3, key: state} if key else state, CHECKPOINT)
    assert_loads(network)


def test_training_checkpoint_loads_without_running_its_code():
    network = build_network()
    optimizer = torch.optim.Adam(network.parameters())
    network(torch.rand(3, 2)).sum().backward()
    optimizer.step()
    checkpoint = {
        "state_dict": add_prefix("model.", network) | {"criterion.weight": torch.ones(2)},
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(lr=0.1, data=Path("data")),
        "hyper_parameters": AttributeDict(lr=0.1),
        "history": collections.defaultdict(list, accuracy=[np.float64(0.5), np.ones(2)]),
        "metrics": {"accuracy": torch.tensor(0.5)},
        "callback": FileCreator(),
    }
    torch.save(checkpoint, CHECKPOINT)
    assert_loads(network)
    assert not Path("marker").exists()


@pytest.mark.parametrize("content", [{"weight": FileCreator()}, build_network()])
def test_pickled_objects_are_rejected_without_running(content):
    torch.save(content, CHECKPOINT)
    with pytest.raises(InputError, match="nothing else is unpickled"):
        read_weights(CHECKPOINT)
    assert not Path("marker").exists()


@pytest.mark.parametrize("is_nested", [False, True])
def test_several_state_dicts_require_weights_key(is_nested):
    networks = {"model": build_network(), "ema": build_network()}
    if is_nested:
        torch.save({name: network.state_dict() for name, network in networks.items()}, CHECKPOINT)
    else:
        torch.save({"state_dict": nn.ModuleDict(networks).state_dict()}, CHECKPOINT)
    with pytest.raises(InputError, match=r"model, ema\. Select one with --weights-key"):
        assert_loads(networks["model"])
    with pytest.raises(InputError, match=r"--weights-key teacher .* model, ema"):
        read_weights(CHECKPOINT, "teacher")
    for key, network in networks.items():
        assert_loads(network, key)


def test_wrapper_normalization_is_not_dropped_silently():
    network = build_network()
    torch.save(add_prefix("module.model.", network) | {"module.normalizer.mean": torch.ones(3)}, CHECKPOINT)
    with pytest.raises(InputError, match=r"normalizer\.mean.*--weights-key model"):
        assert_loads(network)
    assert_loads(network, "model")


def test_shape_mismatch_leaves_model_unchanged():
    model = nn.Linear(2, 2)
    original_bias = model.bias.clone()
    with pytest.raises(InputError, match=r"weight \(3, 2\), not \(2, 2\)"):
        load_weights(model, {"weight": torch.zeros(3, 2), "bias": torch.zeros(2)}, "file")
    assert torch.equal(model.bias, original_bias)


def test_unreadable_legacy_file_names_its_format():
    torch.save({"args": argparse.Namespace()}, CHECKPOINT, _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"legacy format of torch before 1\.6"):
        read_weights(CHECKPOINT)


def test_metadata_is_read_only_from_fastadv_files():
    path = Path("model.safetensors")
    state = build_network().state_dict()
    save_tensors(path, state, {"format_version": 1, **vars(METADATA)})
    assert read_weights(path).metadata == METADATA
    safetensors.torch.save_file(state, path, {"format": "pt"})
    assert read_weights(path).metadata is None


@pytest.mark.parametrize(
    ("mean", "std", "metadata", "expected"),
    [
        (None, None, None, (None, None)),
        ([0.0], [1 / 255], None, ((0.0,), (1 / 255,))),
        (None, None, METADATA, ((0.28,), (0.35,))),
        ([0.28, 0.28, 0.28], None, METADATA, ((0.28,), (0.35,))),
    ],
)
def test_normalization_defaults_to_metadata(mean, std, metadata, expected):
    assert resolve_normalization(mean, std, metadata) == expected


@pytest.mark.parametrize(
    ("mean", "std", "metadata", "message"),
    [
        ([127.5], None, None, r"Divide it by 255: --mean 0\.5\."),
        ([0.5], [51], None, r"Divide it by 255: --std 0\.2\."),
        ([0.5], None, METADATA, r"trained with --mean 0\.28, not 0\.5"),
    ],
)
def test_normalization_rejects_byte_scale_and_conflicts(mean, std, metadata, message):
    with pytest.raises(InputError, match=message):
        resolve_normalization(mean, std, metadata)
