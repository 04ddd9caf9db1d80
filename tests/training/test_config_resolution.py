import pytest

from fastadv.errors import InputError
from fastadv.methods import METHODS
from fastadv.models.pretrained import PretrainedInput
from fastadv.training.auto_defaults import DatasetInfo
from fastadv.training.config_resolution import UserLayers, resolve_config

MNIST = DatasetInfo((1, 28, 28), 60_000)
IMAGENET_INPUT = PretrainedInput((3, 224, 224), (0.48,), (0.22,))


def resolve_layers(method_name, pretrained_input=None, **layers):
    return resolve_config(method_name, METHODS[method_name], UserLayers(**layers), MNIST, pretrained_input)


def test_default_layers_apply_in_order():
    mnist = {"data": "mnist"}
    assert resolve_layers("sads", flags={"data": "custom.npz"}).config.lr == 0.05
    assert resolve_layers("sads", flags=mnist).config.lr == 0.02
    assert resolve_layers("auto", flags=mnist).config.lr == 0.012
    assert resolve_layers("auto", IMAGENET_INPUT, flags=mnist | {"pretrained": True}).config.lr == 2e-4


@pytest.mark.parametrize("layer_count", range(5))
def test_each_user_layer_overrides_those_before_it(layer_count):
    names = ["teacher", "objects", "config_file", "flags"][:layer_count]
    layers = {name: {"mean": (index,)} for index, name in enumerate(names, 1)}
    assert resolve_layers("sads", IMAGENET_INPUT, **layers).config.mean == (layer_count or 0.48,)


def test_length_flag_replaces_the_length_in_a_config_file():
    config_file = {"budget": "1m", "total_steps": 900, "even_cost": True}
    config, method = resolve_layers("auto", config_file=config_file, flags={"epochs": 3})
    assert (config.epochs, config.budget, config.total_steps, method.even_cost) == (3, None, None, False)
    assert config_file == {"budget": "1m", "total_steps": 900, "even_cost": True}


def test_l2_norm_requires_eps():
    with pytest.raises(InputError, match="--norm l2 needs --eps"):
        resolve_layers("sads", flags={"norm": "l2"})
