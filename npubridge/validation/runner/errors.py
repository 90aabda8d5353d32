"""How a validation ends."""

# Python itself exits with 1 when it cannot start a file, which must not read as a mismatch.
PASSED, SETUP_FAILED, MISMATCH = 0, 2, 3


class SetupError(Exception):
    """The check cannot be run. The message gives the cause and a way out."""
