"""Field types on the command line and in TOML, and suggestions for unknown flags."""

import tomllib
from collections.abc import Sequence
from dataclasses import make_dataclass
from typing import Literal

import pytest
import tomli_w

from fastadv.cli.flags import parse_flags, pop_config
from fastadv.config_parsing import coerce_options, serialize_options
from fastadv.errors import InputError
from fastadv.methods import METHODS
from fastadv.training.config import TrainingConfig


@pytest.mark.parametrize(
    ("field_type", "text", "expected"),
    [
        (list[int], "-1,2", [-1, 2]),
        (list[bool], "true,false", [True, False]),
        (list, "1,0.5,a", [1, 0.5, "a"]),
        (Sequence[float], "1/2", (0.5,)),
        (tuple[int, float], "1,2", (1, 2.0)),
        (float | int, "3", 3),
        (int | float, "1/4", 0.25),
        (str | float, "0.5", 0.5),
        (float | str, "auto", "auto"),
        (list[float] | float, "2", 2.0),
        (float | list[float], "2,3", [2.0, 3.0]),
        (str | list[str], "a,b", ["a", "b"]),
        (None | list[Literal[1, 2]], "2", [2]),
        (bool | int, "false", False),
        (int | None, "none", None),
    ],
)
def test_flag_value_parses_and_survives_toml(field_type, text, expected):
    cls = make_dataclass("Options", [("value", field_type, 1)], bases=(METHODS["normal"],), frozen=True)
    config = pop_config(cls, parse_flags("train", "", [f"--value={text}"], cls))
    restored = coerce_options(tomllib.loads(tomli_w.dumps(serialize_options(config))), cls)
    assert repr(config.value) == repr(restored["value"]) == repr(expected)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--epoch", "--epochs"),
        ("--batch=3", "--batch-size"),
        ("--epsilon", "--eps"),
        ("--sede", "--seed"),
        ("--steps", None),
        ("--beta", None),
        ("--workers", None),
        ("--learning-rate", None),
        ("-x", None),
    ],
)
def test_only_a_close_flag_is_suggested(flag, expected):
    with pytest.raises(InputError) as error:
        parse_flags("train", "", [flag, "3"], TrainingConfig, METHODS["sads"])
    hint = f" Did you mean {expected}?" if expected else ""
    assert str(error.value) == f"Unknown option: {flag.partition('=')[0]}.{hint} See `fastadv train --help`."
