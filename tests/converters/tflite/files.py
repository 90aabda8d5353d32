"""Small .tflite files, built from the schema alone, and their conversion checked against LiteRT."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from npubridge import convert_subgraph
from tests.support import snr

NONE, RELU, RELU_N1_TO_1, RELU6, TANH = range(5)
SAME, VALID = range(2)


def table(kind, **fields):
    made = getattr(schema, f"{kind}T")()
    assert set(fields) <= set(vars(made))
    vars(made).update(fields)
    return made


class File:
    """`file.op("ADD", x, y)` adds an operator and returns the index of its result.

    Operands that are not indices become constants: lists as int32, arrays as they are.
    LiteRT works out the shapes of the results, so they need not be given.
    """

    def __init__(self, parent=None):
        self.random, self.names = np.random.default_rng(0), []
        self.root = (
            parent.root
            if parent
            else table(
                "Model", version=3, buffers=[table("Buffer")], operatorCodes=[], subgraphs=[]
            )
        )
        self.graph = table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.index = len(self.root.subgraphs)
        self.root.subgraphs.append(self.graph)

    def normal(self, *shape, scale=1.0):
        return (scale * self.random.normal(size=shape)).astype(np.float32)

    def buffer(self, data):
        self.root.buffers.append(table("Buffer", data=np.frombuffer(data, np.uint8)))
        return len(self.root.buffers) - 1

    def tensor(self, shape=(), dtype="float32", scale=None, zero=0, axis=0, name=None, **fields):
        tensors = self.graph.tensors
        made = table("Tensor", shape=list(shape), name=name or f"t{len(tensors)}", **fields)
        made.type = getattr(schema.TensorType, dtype.upper())
        if scale is not None:
            scales = np.float32(scale).reshape(-1)
            zeros = np.full(len(scales), zero, np.int64)
            made.quantization = table(
                "QuantizationParameters", scale=scales, zeroPoint=zeros, quantizedDimension=axis
            )
        tensors.append(made)
        return len(tensors) - 1

    def input(self, *shape, **fields):
        self.graph.inputs.append(self.tensor(shape, **fields))
        return self.graph.inputs[-1]

    def variable(self, *shape, **fields):
        return self.tensor(shape, isVariable=True, **fields)

    def constant(self, value, **fields):
        array = np.asarray(value, np.int32 if isinstance(value, list) else None)
        fields = {"shape": array.shape, "dtype": array.dtype.name, **fields}
        return self.tensor(buffer=self.buffer(array.tobytes()), **fields)

    def weights(self, *shape, scale=0.01, dtype="int8", **fields):
        low, high = (-127, 128) if dtype != "uint8" else (0, 256)
        return self.constant(self.random.integers(low, high, shape, dtype), scale=scale, **fields)

    def op(self, name, /, *operands, options=None, out=None, custom=None, **fields):
        """`options` names the table of the fields. `out` has the results, or their number."""
        code = getattr(schema.BuiltinOperator, name, schema.BuiltinOperator.CUSTOM)
        entry = table("OperatorCode", builtinCode=code, deprecatedBuiltinCode=min(code, 127))
        entry.customCode = None if hasattr(schema.BuiltinOperator, name) else name
        entry.version = 2 if name == "BROADCAST_TO" else 1
        self.root.operatorCodes.append(entry)
        self.names.append(name)
        inputs = [x if type(x) is int else -1 if x is None else self.constant(x) for x in operands]
        if not isinstance(out, list):
            types = [out] if isinstance(out, str) else ["float32"] * (out or 1)
            out = [self.tensor(dtype=dtype) for dtype in types]
        op = table("Operator", opcodeIndex=len(self.root.operatorCodes) - 1, inputs=inputs)
        op.outputs, op.customOptions = out, custom and list(custom)
        if options and hasattr(schema.BuiltinOptions, f"{options}Options"):
            op.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            op.builtinOptions = table(f"{options}Options", **fields)
        elif options:
            op.builtinOptions2Type = getattr(schema.BuiltinOptions2, f"{options}Options")
            op.builtinOptions2 = table(f"{options}Options", **fields)
        self.graph.operators.append(op)
        return out[0] if len(out) == 1 else out

    def conv(self, x, weight, bias, name="CONV_2D", **fields):
        options = "Conv2D" if name == "CONV_2D" else "DepthwiseConv2D"
        return self.op(
            name, x, weight, bias, options=options, **{"strideH": 1, "strideW": 1, **fields}
        )

    def finish(self, outputs):
        self.graph.outputs = list(outputs) if isinstance(outputs, list) else [outputs]
        return self

    def content(self):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.root.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        (path := folder / "source.tflite").write_bytes(self.content())
        return path


def load(content):
    kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    return interpreter


def feeds_for(content, count, seed=1):
    """Real values. Quantized inputs span their type, and indices lie in 0 to 2."""
    random, details = np.random.default_rng(seed), load(content).get_input_details()

    def values(detail):
        shape, dtype, (scale, zero) = detail["shape"], detail["dtype"], detail["quantization"]
        if scale:
            stored = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, shape)
            return ((stored - zero) * np.float32(scale)).astype(np.float32)
        if dtype == np.float32:
            return random.normal(size=shape).astype(dtype)
        return random.integers(0, 2 if dtype == np.bool_ else 3, shape).astype(dtype)

    return [{detail["name"]: values(detail) for detail in details} for _ in range(count)]


def run(content, feeds, state=None):
    """The real outputs of one interpreter for each feed. `state` ties inputs to outputs."""
    interpreter, results = load(content), []
    for feed in feeds:
        for detail in interpreter.get_input_details():
            name, (scale, zero) = detail["name"], detail["quantization"]
            x = feed[name] if name in feed else results[-1][state[name]] if results else 0
            x = np.broadcast_to(np.rint(x / scale) + zero if scale else x, detail["shape"])
            interpreter.set_tensor(detail["index"], x.astype(detail["dtype"]))
        interpreter.invoke()
        results.append({})
        for detail in interpreter.get_output_details():
            y, (scale, zero) = interpreter.get_tensor(detail["index"]), detail["quantization"]
            results[-1][detail["name"]] = (np.float32(y) - zero) * scale if scale else y
    return results


def checked(file, folder, floor=90, target="xnnpack", **options):
    """The conversion, in float32 unless told otherwise, over a few runs in a row."""
    result = convert_subgraph(file.save(folder), target, **{"precision": "float32", **options})
    feeds = feeds_for(file.content(), 6)
    state = {port.name: f"{port.name}_next" for port in result.report.inputs}
    wanted, got = run(file.content(), feeds), run(result.tflite, feeds, state)
    for name in wanted[0]:
        assert got[0][name].dtype == wanted[0][name].dtype
        assert snr([each[name] for each in wanted], [each[name] for each in got]) > floor
    return result
