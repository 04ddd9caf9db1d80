import json

import pytest
import torch

from fastadv.benchmarking.estimate import CARDS, GPU_REWRITES, record_step_costs, sum_costs
from fastadv.benchmarking.operator_costs import Cost, count_operator
from fastadv.cli import main
from fastadv.compiler.execution_config import ExecutionConfig

aten = torch.ops.aten


def count_call(operator, *args):
    return list(count_operator(operator, args, {}, operator(*args)))


def test_operators_are_counted_as_a_gpu_runs_them():
    images = torch.ones(2, 3, 8, 8)
    options = [1, 1], [1, 1], [1, 1], False, [0, 0], 1
    assert count_call(aten.convolution.default, images, torch.ones(5, 3, 3, 3), torch.ones(5), *options) == [
        Cost("convolution", 1, 4 * (384 + 135 + 640), 2 * 640 * 27),
        Cost("convolution bias", 1, 4 * (640 + 5 + 640)),
    ]
    broadcast = torch.ones(3, 1, 1).expand_as(images)
    assert count_call(aten.mul.Tensor, images, broadcast) == [Cost("mul", 1, 4 * (384 + 3 + 384))]
    assert count_call(aten.mm.default, torch.ones(2, 3), torch.ones(3, 4)) == [Cost("mm", 1, 4 * (6 + 12 + 8), 48)]
    assert count_call(aten.permute.default, images, [0, 2, 3, 1]) == []


def test_roofline_takes_the_longer_of_arithmetic_and_traffic():
    card = CARDS["h100"]
    costs = [Cost("mm", 1, 1, int(card.flop_rate)), Cost("add", 1, int(2 * card.bandwidth))]
    assert sum_costs(costs, card).roofline_ms == pytest.approx(3000)


@pytest.mark.parametrize(
    ("method", "data", "options", "max_launches", "max_gigabytes", "gigaflops"),
    [
        ("sads", "cifar10", {"model": "resnet34"}, 600, 5.2, 1484),
        ("pgd", "cifar10", {"model": "resnet34", "steps": 7}, 950, 4, 5046),
        ("pgd", "mnist", {"model": "lenet-plus", "steps": 40}, 550, 1, 295),
    ],
    ids=["resnet34-sads", "resnet34-pgd-7", "lenet-plus-pgd-40"],
)
def test_fused_steps_stay_within_their_limits(method, data, options, max_launches, max_gigabytes, gigaflops):
    """`gigaflops` was counted on the unfused step, so a fusion that lost a layer would fail too."""
    execution = ExecutionConfig(torch.bfloat16, GPU_REWRITES, trace=True)
    _, costs = record_step_costs(method, data, execution, batch_size=128, **options)
    totals = sum_costs(costs, CARDS["h100"])
    assert totals.launches <= max_launches
    assert totals.gigabytes_outside_products <= max_gigabytes
    assert totals.gigaflops == pytest.approx(gigaflops, rel=1e-3)


def test_profile_estimate_reports_fused_and_unfused_totals(capsys):
    command = ["profile", "pgd", "--estimate", "--amp", "--model", "slim", "--steps", "3", "--card", "a100"]
    assert main([*command, "--json"]) == 0
    (estimate,) = json.loads(capsys.readouterr().out)["estimates"]
    assert estimate["fused"]["launches"] == sum(totals["launches"] for totals in estimate["operators"].values())
    assert estimate["fused"]["launches"] < estimate["unfused"]["launches"]
    assert estimate["fused"]["gigaflops"] == pytest.approx(estimate["unfused"]["gigaflops"])
    assert main(command) == 0
    assert "an estimate, not a measurement" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"), [(["--estimate", "--card", "h10"], "h100"), (["--card", "h100"], "only with --estimate")]
)
def test_profile_rejects_an_invalid_card(capsys, flags, message):
    assert main(["profile", "pgd", *flags]) == 2
    assert message in capsys.readouterr().err
