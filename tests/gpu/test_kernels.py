"""The Triton kernels on a card. tests/kernels runs the same checks in the interpreter."""

import pytest

from tests.launching import python


@pytest.mark.real_gpu
def test_each_kernel_equals_its_torch_version():
    assert "passed" in python("-m", "tests.kernels.checks", "cuda:0")
