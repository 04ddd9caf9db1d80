"""Converts a time limit (`--budget`) to a step count, by timing the real step on this machine."""

import copy
import statistics
import time

from fastadv.device import measure_call_seconds
from fastadv.instrumentation.module_state import restore_tensors_on_exit
from fastadv.training.engine import Engine

TIMING_PROGRESS_POINTS = (0.125, 0.375, 0.625, 0.875)
"""Where in the run steps are timed, since their cost can depend on the phase."""
MIN_STEPS = 10
_TIMING_FRACTION = 0.02
_MAX_TIMING_SECONDS = 20.0
_TRAINING_FRACTION = 0.92
"""Of the remaining time. The rest is for validation, checkpoints and drift in the machine's speed."""
_ENSEMBLE_WARM_UP_STEPS = 8
"""With frozen models, the phase can change at every step."""
_TRIAL_TOTAL_STEPS = 100_000


def measure_step_seconds(engine: Engine, duration: float) -> float:
    """Return the mean step time over a run, from about `duration` seconds of trial steps. All state is restored."""
    host_state = copy.deepcopy(engine.get_host_state())
    total_steps = engine.total_steps
    warm_up_steps = _ENSEMBLE_WARM_UP_STEPS if engine.frozen_models else 1
    samples = []
    engine.set_total_steps(_TRIAL_TOTAL_STEPS)
    with restore_tensors_on_exit(engine.state_dict().values(), engine.device):
        for progress in TIMING_PROGRESS_POINTS:
            engine.warm_up(progress, warm_up_steps)
            seconds = measure_call_seconds(engine.step, 1, engine.device)
            call_count = min(int(duration / len(TIMING_PROGRESS_POINTS) / seconds), _TRIAL_TOTAL_STEPS // 10)
            # Every step has a collective, so all ranks must run the same number.
            (call_count,) = engine.distributed_context.all_reduce_max(call_count)
            if call_count:
                seconds = measure_call_seconds(engine.step, call_count, engine.device)
            samples.append(seconds)
    engine.state.update(host_state)
    engine.set_total_steps(total_steps)
    engine.seek_to(0)
    return statistics.mean(samples)


def count_affordable_steps(engine: Engine, time_limit: float, start_time: float) -> int:
    """Return how many steps fit between now and `time_limit` seconds after `start_time`."""
    step_seconds = measure_step_seconds(engine, min(_TIMING_FRACTION * time_limit, _MAX_TIMING_SECONDS))
    engine.prepare_step()
    remaining_seconds = time_limit - (time.perf_counter() - start_time)
    step_count = int(_TRAINING_FRACTION * remaining_seconds / step_seconds)
    return min(engine.distributed_context.all_gather(step_count))
