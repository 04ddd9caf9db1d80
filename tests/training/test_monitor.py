import pytest

from fastadv.metrics import ValidationMetrics
from fastadv.training.monitor import Monitor, choose_validation_size, schedule_validations


def make_metrics(robust, fgsm=None, clean=0.9, constant=False, n=1000):
    return ValidationMetrics(n, "pgd-10", clean, robust if fgsm is None else fgsm, robust, 1.0, 2.0, 2.0, constant)


def make_monitor(*validations, adversarial=True):
    return Monitor(adversarial, list(enumerate(validations, 1)))


@pytest.mark.parametrize(
    ("validations", "reason"),
    [
        ([make_metrics(0.6), make_metrics(0.41)], None),
        ([make_metrics(0.6), make_metrics(0.5), make_metrics(0.4)], "fell from 60.0% to 40.0%"),
        ([make_metrics(0.5, fgsm=0.79)], None),
        ([make_metrics(0.5, fgsm=0.8)], "80.0% under FGSM but 50.0%"),
        ([make_metrics(0.5, clean=0.5, constant=True), make_metrics(0.2)], None),
        ([make_metrics(0.6, n=10), make_metrics(0.4, n=10)], None),
    ],
)
def test_collapse_is_a_fall_of_20_points_or_a_gap_of_30(validations, reason):
    actual = make_monitor(*validations).detect_collapse()
    assert reason in actual if reason else actual is None


def test_first_collapse_step_is_kept_after_recovery():
    monitor = make_monitor(make_metrics(0.5), make_metrics(0.1), make_metrics(0.6))
    assert (monitor.detect_collapse(), monitor.find_first_collapse_step()) == (None, 2)


def test_a_gap_during_the_warm_up_is_no_collapse():
    monitor = Monitor(True, [(1, make_metrics(0.1, fgsm=0.6)), (2, make_metrics(0.1, fgsm=0.6))], warm_up_steps=2)
    assert monitor.find_first_collapse_step() == 2


@pytest.mark.parametrize(
    ("last", "expected"), [(make_metrics(0.48), 3), (make_metrics(0.45), 2), (make_metrics(0.49, fgsm=0.9), 2)]
)
def test_later_weights_are_selected_within_two_standard_errors(last, expected):
    validations = list(enumerate([make_metrics(0.5), make_metrics(0.49), last], 1))
    assert (
        Monitor(True, validations, prefers_later=True).select_best()[0],
        Monitor(True, validations).select_best()[0],
    ) == (
        expected,
        1,
    )


def test_best_checkpoint_selection():
    validations = (
        make_metrics(0.11, clean=0.11, constant=True),
        make_metrics(0.05, clean=0.8),
        make_metrics(0.0, fgsm=0.5, clean=0.99),
    )
    assert make_monitor(*validations).select_best()[0] == 2
    normal = make_monitor(*validations, adversarial=False)
    assert (normal.select_best()[0], normal.detect_collapse()) == (3, None)


@pytest.mark.parametrize(
    ("images", "epochs", "passes"), [(10_000, 5, 5), (10_000, 1, 5), (60_000, 50, 5), (60_000, 1, 3), (50_000, 100, 17)]
)
def test_validation_cost_is_bounded_and_includes_the_last_step(images, epochs, passes):
    validation_set = choose_validation_size(images, passes * epochs)
    steps = epochs * ((images - validation_set) // 64)
    validations = schedule_validations(steps, passes * 64, validation_set)
    assert max(validations) == steps and validation_set >= 50
    assert len(validations) * validation_set * 27 <= 0.031 * steps * passes * 64
