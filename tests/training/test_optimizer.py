import copy

import pytest
import torch
from torch import nn

from fastadv.compiler.execution_config import ExecutionConfig
from fastadv.methods.normal import Normal
from fastadv.training.muon import Muon, find_boundary_weights
from fastadv.training.optimizers import LossScale, Sgd
from tests.helpers import CPU, make_engine


def test_an_overflow_skips_the_update_and_halves_the_scale():
    layer = nn.Linear(1, 1, bias=False)
    scale = LossScale(CPU)
    optimizer = Sgd(layer, 0.9, 0.0, scale)
    before = layer.weight.item()
    first_scale = scale.scale.item()
    optimizer.update((layer.weight.half() * 1000).float().sum(), torch.tensor(0.1))
    assert (layer.weight.item(), scale.scale.item()) == (before, first_scale / 2)
    optimizer.update(layer.weight.half().float().sum(), torch.tensor(0.1))
    torch.testing.assert_close(layer.weight.item(), before - 0.1, atol=1e-6, rtol=0)


def test_frozen_and_unused_weights_are_unchanged():
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
    layers[0].requires_grad_(False)
    before = [layer.weight.clone() for layer in layers]
    Sgd(layers, 0.9, 0.1, None).update(layers[1](layers[0](torch.ones(2))).sum(), torch.tensor(0.1))
    assert [torch.equal(layer.weight, old) for layer, old in zip(layers, before, strict=True)] == [True, False, True]


def test_muon_matches_torchs_muon_on_hidden_matrices_and_adamw_on_the_rest():
    actual = nn.Sequential(nn.Linear(6, 24), nn.Linear(24, 16), nn.Linear(16, 20), nn.Linear(20, 3))
    reference = copy.deepcopy(actual)
    start = copy.deepcopy(actual)
    inputs = torch.randn(3, 64, 6)
    hidden = [reference[1].weight, reference[2].weight]
    remaining = [item for item in reference.parameters() if all(item is not matrix for matrix in hidden)]
    oracles = [
        torch.optim.Muon(hidden, 0.01, 0.5, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(remaining, 0.01, weight_decay=0.5),
    ]
    optimizer = Muon(actual, 0.9, 0.5, None)
    # The oracle orthogonalises in bf16, which blows up the noise in a gradient of low rank.
    gradient_offsets = [torch.randn_like(item) for item in actual.parameters()]

    def loss(model, batch):
        return model(batch).square().mean() + sum(
            (w * p).sum() for w, p in zip(model.parameters(), gradient_offsets, strict=True)
        )

    for batch in inputs:
        optimizer.update(loss(actual, batch), torch.tensor(0.01))
        reference.zero_grad()
        loss(reference, batch).backward()
        for oracle in oracles:
            oracle.step()
    for actual_weight, expected, before in zip(
        *(item.parameters() for item in (actual, reference, start)), strict=True
    ):
        assert (actual_weight - expected).norm() < 0.06 * (expected - before).norm()


def test_overflow_leaves_muon_state_unchanged():
    layers = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    optimizer = Muon(layers, 0.9, 0.1, LossScale(CPU))
    before = copy.deepcopy(layers.state_dict())
    optimizer.update(layers(torch.ones(4)).sum() * torch.inf, torch.tensor(0.1))
    torch.testing.assert_close(layers.state_dict(), before, rtol=0, atol=0)
    assert not any(tensor.any() for name, tensor in optimizer.state_dict().items() if name != "scale")


def test_muon_batches_weights_of_one_shape_as_if_each_were_alone():
    model = nn.Sequential(*(nn.Conv2d(4, 4, 3, padding=1, bias=False) for _ in range(5)))
    offsets = [torch.randn_like(weight) for weight in model.parameters()]

    def take_step(trained_indices):
        trained = copy.deepcopy(model)
        loss = sum((trained[index].weight * offsets[index]).sum() for index in trained_indices)
        Muon(trained, 0.9, 0.1, None).update(loss, torch.tensor(0.1))
        return trained

    batched = take_step([1, 2, 3])
    for index in (1, 2, 3):
        torch.testing.assert_close(batched[index].weight, take_step([index])[index].weight)
        assert not torch.allclose(batched[index].weight, model[index].weight)


def test_boundary_weights_follow_the_data_flow():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = nn.Linear(8, 8)
            self.head = nn.Linear(8, 2)
            self.stem = nn.Conv2d(1, 2, 1)
            self.attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

        def forward(self, images):
            features = self.attention(self.stem(images).flatten(1)[:, None])[:, 0]
            return self.head(features + self.hidden(features).relu())

    model = HeadFirst()
    weights = find_boundary_weights(model, torch.rand(2, 1, 2, 2))
    assert list(map(id, weights)) == [id(model.stem.weight), id(model.head.weight)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_precision_follows_amp(dtype, monkeypatch):
    dtypes = set()

    def record_dtype(matrix, *arguments):
        dtypes.add(matrix.dtype)
        return matrix

    monkeypatch.setattr("fastadv.newton_schulz.orthogonalize_matrix", record_dtype)
    make_engine(Normal(), path=ExecutionConfig(dtype), optimizer="muon").step()
    assert dtypes == {dtype}
