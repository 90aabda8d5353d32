"""What all tests share."""

import pytest

from npubridge.verify import placement


@pytest.fixture(autouse=True, scope="session")
def _memory_is_estimated():
    """Starting Vela for each of the many tiny conversions would double the suite's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "can_measure_memory", lambda _: False)
        yield
