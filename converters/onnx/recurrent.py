"""Recurrent layers."""

from npubridge.converters.common import recurrent
from npubridge.converters.onnx.operands import onnx_op

onnx_op("GRU")(recurrent.gru)
onnx_op("LSTM")(recurrent.lstm)
onnx_op("RNN")(recurrent.rnn)
