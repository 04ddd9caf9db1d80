"""Attacks on the default run's model. fastadv's times include all of the set-up."""

import pytest

import fastadv
from bench.baseline_attacks import Score, build_foolbox_pgd, build_torchattacks_pgd, score_baseline
from bench.timing import Subprocess


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fastadv.train("sads", amp=True, out=tmp_path_factory.mktemp("run"))


def test_pgd_40_evaluation(benchmark, publish, run):
    pytest.importorskip("torchattacks", reason="pip install --no-deps torchattacks")
    benchmark.group = "evaluation"
    result = benchmark.pedantic(lambda: fastadv.evaluate(run, attack="pgd", amp=True), rounds=1)
    scores = {"fastadv": Score(result.robust_accuracy, result.seconds)}
    with Subprocess() as process:
        for name, build_attack in {"torchattacks": build_torchattacks_pgd, "foolbox": build_foolbox_pgd}.items():
            scores[name] = process.call(score_baseline, build_attack, run, None, range(result.n), result.eps)
    accuracies = {name: score.robust_accuracy for name, score in scores.items()}
    milliseconds = {name: 1e3 * score.seconds for name, score in scores.items()}
    publish("pgd-40-evaluation", {"ms": milliseconds, "accuracy": accuracies, "n": result.n})
    assert result.robust_accuracy <= min(accuracies.values()) + 0.005


@pytest.mark.parametrize("attack", [name.replace("_", "-") for name in fastadv.attacks.__all__])
def test_attack(benchmark, run, attack):
    steps = {"fgsm": None, "square": 100}.get(attack, 10)
    benchmark.group = "each attack, short, on 64 images"
    result = benchmark.pedantic(lambda: fastadv.evaluate(run, attack=attack, amp=True, limit=64, steps=steps), rounds=1)
    assert result.robust_accuracy < result.clean_accuracy
