import signal
import time

import pytest

from fastadv.cli import main


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_inside_a_finalizer_stops_the_command(signal_number, monkeypatch, capsys):
    class SignalsWhenFreed:
        def __del__(self):
            signal.raise_signal(signal_number)

    def run_command(arguments):
        SignalsWhenFreed()
        for _ in range(200):
            time.sleep(0.05)
        return 0

    monkeypatch.setattr("fastadv.cli.reproduce.run", run_command)
    assert main(["reproduce"]) == 128 + signal_number
    assert "Traceback" not in capsys.readouterr().err
