import codecs
import csv
import os
import random

import pytest

from fastadv.evaluation.csv_output import write_csv


def read_rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("=1+1", "'=1+1"),
        ("\t @SUM(A1)", "'\t @SUM(A1)"),
        ("\N{FULLWIDTH EQUALS SIGN}1", "'\N{FULLWIDTH EQUALS SIGN}1"),
        ("-1", "'-1"),
        (-1, "-1"),
        (None, ""),
        (os.fsdecode(b"caf\xe9.png"), r"caf\xe9.png"),
        ("\ud800\0", r"\ud800\x00"),
    ],
)
def test_cell_is_escaped(cell, expected, tmp_path):
    assert read_rows(write_csv(tmp_path / "a.csv", ["index", "text"], [[0, cell]]))[1] == ["0", expected]


def test_random_text_is_recoverable_and_never_a_formula(tmp_path):
    generator = random.Random(0)
    texts = ["".join(generator.choices("=+-@'\",; \t\r\n猫éa", k=generator.randrange(6))) for _ in range(2000)]
    path = write_csv(tmp_path / "a.csv", ["index", "text"], enumerate(texts))
    cells = [cell for _, cell in read_rows(path)[1:]]
    assert [cell.removeprefix("'") for cell in cells] == texts
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in cells)
    assert path.read_bytes().startswith(codecs.BOM_UTF8)


def test_file_that_appeared_during_the_evaluation_is_kept(tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    path = write_csv(tmp_path / "a.csv", ["name"], [["a;b"]])
    assert (tmp_path / "a.csv").read_text() == "mine"
    assert path.read_bytes() == b'name\r\n"a;b"\r\n'
