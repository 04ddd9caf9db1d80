"""Ways to write a classifier that leave its function unchanged."""

import copy
import warnings
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

SHAPE = (1, 8, 8)
CLASS_COUNT = 4
AuxiliaryOutput = namedtuple("AuxiliaryOutput", ["logits", "aux_logits"])


def build_network(class_count=CLASS_COUNT):
    features = nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*features, nn.Linear(256, 16), nn.ReLU(), nn.Linear(16, class_count))


class Wrapper(nn.Module):
    def __init__(self, network, function):
        super().__init__()
        self.inner = network
        self.function = function
        self.register_buffer("call_count", torch.zeros(()), persistent=False)

    def forward(self, images):
        return self.function(self, self.inner, images)


def flatten_with_view(wrapper, network, images):
    features = network[:2](images)
    return network[3:](features.view(features.size(0), -1))


def squeeze_features(wrapper, network, images):
    features = network[:3](images).squeeze()
    return network[3:](features.flatten(1))


def modify_input(wrapper, network, images):
    return network(images.mul_(2) / 2)


def modify_input_data(wrapper, network, images):
    images.data.mul_(2)
    return network(images / 2)


def checkpoint_features(wrapper, network, images, *, use_reentrant):
    return network[2:](checkpoint(network[:2], images, use_reentrant=use_reentrant))


def checkpoint_in_training(wrapper, network, images):
    return checkpoint(network, images, use_reentrant=True) if wrapper.training else network(images)


def set_cudnn_flags(wrapper, network, images):
    with torch.backends.cudnn.flags(enabled=False):
        return network(images)


def return_features_first(wrapper, network, images):
    features = network[:-1](images)
    return features, network[-1](features)


def return_auxiliary_in_training(wrapper, network, images):
    logits = network(images)
    return AuxiliaryOutput(logits, -logits) if wrapper.training else logits


def count_calls(wrapper, network, images):
    wrapper.call_count += 1
    return network(images)


def add_numpy_constant(wrapper, network, images):
    """The NumPy step is beside the gradient's path."""
    return network(images + torch.from_numpy(np.zeros_like(images.numpy())))


def add_weight_hook(network):
    prune.identity(network[3], "weight")
    return network


def export_network(network, dynamic_shapes):
    with warnings.catch_warnings(action="ignore"):
        return torch.export.export(network, (torch.rand(5, *SHAPE),), dynamic_shapes=dynamic_shapes).module()


FORWARD_FUNCTIONS = {
    "view": flatten_with_view,
    "squeezed logits": lambda wrapper, network, images: network(images).squeeze(),
    "squeezed features": squeeze_features,
    "trailing axes": lambda wrapper, network, images: network(images)[..., None, None],
    "in-place input": modify_input,
    "in-place input data": modify_input_data,
    "reentrant checkpoint": partial(checkpoint_features, use_reentrant=True),
    "non-reentrant checkpoint": partial(checkpoint_features, use_reentrant=False),
    "checkpoint in training": checkpoint_in_training,
    "cudnn flags": set_cudnn_flags,
    "tuple": lambda wrapper, network, images: (network(images), None),
    "features first": return_features_first,
    "auxiliary logits": return_auxiliary_in_training,
    "dict": lambda wrapper, network, images: {"hidden": images.flatten(1)[:, :4], "logits": network(images)},
    "attribute": lambda wrapper, network, images: SimpleNamespace(logits=network(images)),
    "stateful": count_calls,
    "numpy": add_numpy_constant,
}
FORMS = {name: partial(Wrapper, function=function) for name, function in FORWARD_FUNCTIONS.items()} | {
    "function": lambda network: lambda images: network(images),
    "function of a dict": lambda network: partial(lambda networks, images: networks["a"](images), {"a": network}),
    "bound method": lambda network: network.forward,
    "double": lambda network: network.double(),
    "weight hook": add_weight_hook,
    "export": partial(export_network, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)),
    "export with fixed batch": partial(export_network, dynamic_shapes=None),
}


def make_form(name, network):
    return FORMS[name](copy.deepcopy(network))
