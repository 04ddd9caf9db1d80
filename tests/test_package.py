import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.compiles
def test_wheel_contains_every_package_file(tmp_path):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info", "__pycache__")
    )
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", source], check=True
    )
    archived_names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    files = [
        file
        for directory in ("fastadv", "kernels/fastadv_kernels")
        for file in (source / directory).rglob("*")
        if file.is_file()
    ]
    assert {file.relative_to(source).as_posix().removeprefix("kernels/") for file in files} <= archived_names


@pytest.mark.compiles
def test_training_works_without_triton(small_npz):
    script = f"""
import importlib.util
import sys

find_spec = importlib.util.find_spec
importlib.util.find_spec = lambda name, *args: None if name == "triton" else find_spec(name, *args)
import fastadv_kernels

assert not any(name.startswith("triton") for name in sys.modules)
import fastadv

fastadv.train("pgd", data={str(small_npz)!r}, epochs=1, limit=64, steps=2, device="cpu")
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
