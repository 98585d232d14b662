from importlib.util import find_spec

import pytest

import opbase as ob

if not (find_spec("triton") and find_spec("torch")):
    collect_ignore_glob = ["test_*.py"]  # they define kernels as they are imported


@pytest.fixture
def npu():
    import torch

    import opbase.torch
    import opbase.triton  # noqa: F401

    torch.manual_seed(0)
    with ob.Device() as device:
        yield device


@pytest.fixture
def judged(npu):
    """Compares every launch of the test with Triton's interpreter."""
    from tests.frontends.triton.interpreter import judging

    with judging() as matched:
        yield
    assert matched
