"""One update beside adversarial-robustness-toolbox's trainers, which are given the same adversarial images."""

import copy
from unittest.mock import Mock

import pytest
import torch
from art.attacks import EvasionAttack
from art.defences.trainer import AdversarialTrainerAWPPyTorch, AdversarialTrainerTRADESPyTorch
from art.estimators.classification import PyTorchClassifier

from fastadv.methods import METHODS, pgd
from tests.helpers import build_tiny_cnn, flatten_weights, make_engine, record_batches


def wrap_for_art(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
    # Its TRADES trainer takes the output of a Sequential's first layer for the logits.
    return PyTorchClassifier(
        torch.nn.Sequential(model), torch.nn.CrossEntropyLoss(), (3, 8, 8), 4, optimizer, device_type="cpu"
    )


@pytest.mark.parametrize("name", ["trades", "awp"])
def test_update_matches_art(name, monkeypatch):
    pgd_results = []
    run_pgd = pgd.run_pgd
    monkeypatch.setattr(
        pgd, "run_pgd", lambda *args, **kwargs: pgd_results.append(run_pgd(*args, **kwargs)) or pgd_results[-1]
    )
    engine = make_engine(METHODS[name](**{"perturb_from": 0.0} if name == "awp" else {}))
    model = build_tiny_cnn()
    batches = record_batches(engine)
    engine.step()

    attack = Mock(EvasionAttack, generate=lambda *_, **__: pgd_results[0].images.numpy())
    if name == "trades":
        art_trainer = AdversarialTrainerTRADESPyTorch(wrap_for_art(model), attack, beta=6.0)
    else:
        art_trainer = AdversarialTrainerAWPPyTorch(
            wrap_for_art(model), wrap_for_art(copy.deepcopy(model)), attack, "PGD", 0.01, 6.0, 0
        )
        art_trainer._apply_wp = True
    total, _, count = art_trainer._batch_process(*(tensor.numpy() for tensor in batches[0]))
    assert engine.pop_mean_loss() == pytest.approx(total / count, rel=1e-4)
    torch.testing.assert_close(flatten_weights(engine.module), flatten_weights(model))
    torch.testing.assert_close(engine.module[1].running_var, model[1].running_var)
