"""Random graphs through Vela, for the three Ethos-U generations.

For a long run, name the seeds:
NPUBRIDGE_SEEDS=0:500 pytest tests/targets/test_vela_random_graphs.py
"""

import os
import random

import pytest

from npubridge import convert_subgraph
from tests.random_graphs import random_graph
from tests.support import random_feeds
from tests.targets.judges import assert_vela_agrees

pytest.importorskip("ethosu.vela")
SEEDS = range(*map(int, os.environ.get("NPUBRIDGE_SEEDS", "0:6").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_vela_compiles_it_as_predicted(seed):
    model, pick = random_graph(seed), random.Random(f"vela {seed}").choice
    result = convert_subgraph(
        model,
        ("ethos-u55", "ethos-u65", "ethos-u85")[seed % 3],
        calibration=random_feeds(model, 2),
        precision=pick(["int8", "int8", "int8", "int16", "uint8"]),
        io_layout=pick(["source", "nhwc"]),
        io_dtype=pick(["float32", "int8", "uint8"]),
        effort="fast",
    )
    assert_vela_agrees(result)
