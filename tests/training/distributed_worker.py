"""Run by torchrun for the tests: trains the methods named, whole and with a stop, and saves each rank's own weights."""

import os
import signal
import sys
from contextlib import suppress

import pytest
import torch

import fastadv
from fastadv.errors import Interrupted
from tests.helpers import build_tiny_cnn, call_after_step, get_short_run_options


def main(data, teacher, *names):
    rank = int(os.environ["RANK"])
    for name in names:
        options = get_short_run_options(name, data, teacher) | {"batch_size": 32}
        if os.environ.get("COMPILE"):
            options |= {"compile": True, "amp": True}
        model = build_tiny_cnn(1, 14, 10)
        fastadv.train(name, model=model, out=f"{name}-whole", **options)
        torch.save(model.state_dict(), f"{name}-rank{rank}.pt")
        with pytest.MonkeyPatch.context() as patch, suppress(Interrupted):
            # One rank's signal must stop them all.
            call_after_step(patch, 11, lambda: rank and signal.raise_signal(signal.SIGINT))
            fastadv.train(name, model=build_tiny_cnn(1, 14, 10), out=f"{name}-stopped", **options)
        fastadv.resume(f"{name}-stopped", model=build_tiny_cnn(1, 14, 10))


if __name__ == "__main__":
    main(*sys.argv[1:])
