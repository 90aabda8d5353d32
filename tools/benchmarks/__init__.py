"""The parts of tools/benchmark.py.

peers.py, public.py and running.py also run in a peer's environment, and so do not import npubridge.
"""


class BenchmarkError(Exception):
    """A fault in the models, samples or peers that were given."""
