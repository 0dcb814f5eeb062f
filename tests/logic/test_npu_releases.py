"""What is known about torch_npu from its version alone."""

import pytest
from ddpdoctor_checks.device_handoffs import npu_can_share


@pytest.mark.parametrize(
    ("version", "can"),
    [
        ("2.1.0.post16", False),
        ("2.1.0.post17", True),
        ("2.5.1", False),
        ("2.8.0", True),
        ("", None),
    ],
)
def test_which_npu_releases_can_share(version, can):
    assert npu_can_share(version) is can
