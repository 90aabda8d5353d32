"""What all tests share."""

from fnmatch import fnmatch

import pytest

from npubridge.verify import placement

# Files of tests that start other programs, fuzz, or search at length.
SLOW = [
    *("balance/*", "cli/*", "compatibility/*", "generative/*", "tools/*", "validation/*"),
    *("*torch*", "*vela*", "*fuzz*", "*damaged*", "*backend_cases*", "*random*"),
    *("*/test_page.py", "*/test_vendor.py", "*/test_mixing.py", "*/test_long_axes.py"),
    *("test_packaging.py", "test_manual.py", "test_conversion_pages.py", "test_doc_tables.py"),
]


def pytest_collection_modifyitems(items):
    for item in items:
        path = item.nodeid.partition("::")[0].removeprefix("tests/")
        if any(fnmatch(path, pattern) for pattern in SLOW):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="session")
def _memory_is_estimated():
    """Starting Vela for each of the many tiny conversions would double the suite's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(placement, "can_measure_memory", lambda _: False)
        yield
