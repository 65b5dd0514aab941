import pytest

from kernelproof.gpu.device import resolve_device


def pytest_runtest_setup(item):
    # An unusable GPU raises here, so a broken set-up fails the GPU tests instead of skipping them.
    if item.get_closest_marker("gpu") and resolve_device().type != "cuda":
        pytest.skip("needs an NVIDIA GPU")
