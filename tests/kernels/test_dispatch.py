from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fastadv_kernels import linf_step
from fastadv_kernels.dispatch import can_use_triton

triton = pytest.importorskip("triton")


def fail_to_build():
    raise RuntimeError("Python.h: No such file or directory")


@pytest.mark.parametrize(
    ("has_compiler", "get_target", "expected"),
    [(True, object, "operator"), (False, object, "reference"), (True, fail_to_build, "reference")],
    ids=["working", "no-compiler", "no-headers"],
)
def test_a_gpu_uses_the_reference_if_triton_cannot_build(monkeypatch, request, has_compiler, get_target, expected):
    can_use_triton.cache_clear()
    request.addfinalizer(can_use_triton.cache_clear)
    monkeypatch.setattr("shutil.which", lambda name: name if has_compiler else None)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=get_target))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(linf_step, "operator", lambda *_: "operator")
    monkeypatch.setattr(linf_step, "reference", lambda *_: "reference")
    with FakeTensorMode():
        images = torch.empty(1, device="cuda")
    assert linf_step(images) == expected
