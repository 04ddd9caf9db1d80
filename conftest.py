import os
import random

import pytest
import torch

if not torch.cuda.is_available():
    # Triton reads this when a kernel is defined.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--benchmark", action="store_true", help="run the benchmarks in bench/ in place of the tests")
    parser.addoption("--results", metavar="DIR", help="save the benchmarks' side-by-side results here")
    parser.addoption("--slow-sample", type=int, default=0, metavar="N", help="also run N of the slow tests")
    parser.addoption("--slow-seed", default="0", help="selects the tests of --slow-sample")


def select_slow_tests(config, items):
    slow_items = [item for item in items if item.get_closest_marker("slow")]
    if "slow" in config.getoption("markexpr"):
        return slow_items
    runnable = [item for item in slow_items if torch.cuda.is_available() or not item.get_closest_marker("gpu")]
    sample_size = min(config.getoption("--slow-sample"), len(runnable))
    return random.Random(config.getoption("--slow-seed")).sample(runnable, sample_size)


def pytest_collection_modifyitems(config, items):
    candidates = [item for item in items if ("benchmark" in item.fixturenames) == config.getoption("--benchmark")]
    slow_items = set(select_slow_tests(config, candidates))
    selected = [item for item in candidates if item in slow_items or not item.get_closest_marker("slow")]
    config.hook.pytest_deselected(items=list(set(items) - set(selected)))
    # A slow test that started last would leave the other workers idle.
    items[:] = sorted(selected, key=lambda item: item not in slow_items)
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
