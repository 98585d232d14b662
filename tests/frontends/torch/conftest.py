import pytest

import opbase as ob


@pytest.fixture
def npu():
    """A device that PyTorch sees as its `npu`."""
    pytest.importorskip("torch", reason="needs the torch extra")
    import opbase.torch  # noqa: F401

    with ob.Device() as device:
        yield device
