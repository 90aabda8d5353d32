"""Keras 3's LSTM, which is a WHILE over tensor lists.

The files hold LSTM(4, return_sequences=True) and LSTM(2) on [batch, 5, 3], from Keras 3.16 and
TensorFlow 2.22. lstm.npz has an input, and what Keras computes for it with each file's weights.
"""

from pathlib import Path

import numpy as np
import pytest

from npubridge import convert_subgraph
from tests.support import op_counts

DATA = Path(__file__).parents[2] / "data/keras"


@pytest.mark.parametrize("name", ["lstm_select_ops", "lstm_custom_ops"])
def test_the_loop_is_unrolled(name):
    result = convert_subgraph(DATA / f"{name}.tflite", "xnnpack", precision="float32")
    with np.load(DATA / "lstm.npz") as keras:
        (got,) = result.run({"serving_default_x:0": keras["x"]}).values()
        np.testing.assert_allclose(got, keras[name], atol=1e-6)
    assert op_counts(result)["TANH"] == 2 * 2 * 5
    assert not {"WHILE", "CUSTOM", "GATHER"} & set(op_counts(result))
