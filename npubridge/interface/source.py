"""The program as the source defines it, and how the file will hold its inputs and outputs."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

from npubridge.errors import ConversionError
from npubridge.frontend.graph import Graph
from npubridge.frontend.readers.tflite import TFLiteGraph
from npubridge.frontend.readers.torch_check import check_against_torch
from npubridge.frontend.readers.torch_graph import TorchGraph
from npubridge.frontend.translate import translate
from npubridge.interface.open_axes import with_open_axes_fixed
from npubridge.interface.pixels import with_pixel_inputs
from npubridge.interface.sampling import source_feeds, unused_sample_notes
from npubridge.interface.split_outputs import split_outputs
from npubridge.ir.builder import Builder
from npubridge.ir.ops import is_move
from npubridge.ir.program import Program
from npubridge.ir.tensor import Tensor
from npubridge.layout.boundary import Port
from npubridge.options import Options

Ports = dict[str, Port]
_SPLIT_SAMPLES = 2
_SAME_SHAPE = "Check the pair and `shapes`; a cache that grows must be exported at a fixed length"


def source_program(
    graph: Graph, options: Options, notes: list[str]
) -> tuple[Program, Ports, Ports]:
    """The program that no rule has touched, with its input and output ports."""
    if isinstance(graph, TFLiteGraph):
        options = _with_tensor_names(graph, options)
        notes += graph.notes
    options = replace(options, state=_declared_state(graph, options) | dict(options.state))
    cut = with_open_axes_fixed(graph, options, notes)
    source = translate(graph, cut, options.target.lineage, notes)
    source = _with_shared_names(source, options.state)
    # A cut may leave out a state that the model declares.
    cut_off = [
        n for n, out in graph.state.items() if n not in source.inputs or out not in source.outputs
    ]
    options = replace(options, state={n: o for n, o in options.state.items() if n not in cut_off})
    if untied := [name for name in graph.state if name not in options.state]:
        notes.append(f"With these arguments, the source's state {untied} is no longer tied.")
    notes += unused_sample_notes(source, graph, options)
    if isinstance(graph, TorchGraph):
        notes += [*graph.notes, *check_against_torch(graph, source, options.target.lineage)]
        notes += [_buffer_note(graph, name) for name in graph.state if name in options.state]
    if isinstance(graph, TFLiteGraph):
        options = _with_stored_ports(graph, source, options)
    if options.split_outputs:
        source, options = _with_split_outputs(source, graph, options, notes)
    source = _with_int32_ports(source, options)
    inputs, outputs = options.ports(source)
    inputs = _with_state(inputs, outputs, options)
    if isinstance(graph, TFLiteGraph):
        source, inputs = with_pixel_inputs(graph, source, inputs, notes)
    return source, inputs, outputs


def _with_shared_names(source: Program, state: Mapping[str, str]) -> Program:
    """A graph has one tensor for a name, so there the state "h": "h" comes out as "h_out"."""
    outputs = source.outputs
    names = {f"{n}_out": n for n, fed_by in state.items() if n == fed_by and n not in outputs}
    if not names:
        return source
    return Program(source.inputs, {names.get(name, name): x for name, x in outputs.items()})


def _declared_state(graph: Graph, options: Options) -> dict[str, str]:
    """The model's own pairs, as far as the arguments leave them alone."""
    return {
        name: fed_by
        for name, fed_by in graph.state.items()
        if name not in options.cut.constants and fed_by not in options.state.values()
    }


def _with_tensor_names(graph: TFLiteGraph, options: Options) -> Options:
    """The options, with each name from the file's signature replaced by its tensor's."""

    def renamed(given: Any, *sides: Mapping[str, str]) -> Any:
        if isinstance(given, str):
            return given
        aliases = {k: v for side in sides for k, v in side.items() if k not in graph.defined}
        return {aliases.get(name, name): value for name, value in given.items()}

    inputs, outputs, cut = graph.signature.inputs, graph.signature.outputs, options.cut
    state = {name: outputs.get(output, output) for name, output in options.state.items()}
    return replace(
        options,
        cut=replace(
            cut, shapes=renamed(cut.shapes, inputs), constants=renamed(cut.constants, inputs)
        ),
        io_layout=renamed(options.io_layout, outputs, inputs),
        io_dtype=renamed(options.io_dtype, outputs, inputs),
        state=renamed(state, inputs),
    )


def _with_stored_ports(graph: TFLiteGraph, source: Program, options: Options) -> Options:
    """A .tflite file is NHWC already, and by default the new one has the same integer ports."""
    ports, layout, dtype = {**source.inputs, **source.outputs}, options.io_layout, options.io_dtype
    if isinstance(layout, str):
        layout = {name: layout for name, tensor in ports.items() if tensor.rank == 4}
    layout = {k: v if k in graph.channels_first else "source" for k, v in layout.items()}
    if not isinstance(dtype, str) and options.precision not in ("float16", "float32"):
        dtype = {k: v for k, v in graph.stored_types.items() if k in ports} | dict(dtype)
    return replace(options, io_layout=layout, io_dtype=dtype)


def _buffer_note(graph: TorchGraph, name: str) -> str:
    start = "the buffer's value, which is not zero" if graph.first_state[name].any() else "zero"
    return (
        f"The buffer {name!r} is now an input. Start it at {start}, and feed it from the output "
        f"{graph.state[name]!r}."
    )


def _with_split_outputs(
    source: Program, graph: Graph, options: Options, notes: list[str]
) -> tuple[Program, Options]:
    """Parts inherit the layout and type that were asked for their output."""
    _with_state(*replace(options, io_layout="source", io_dtype="float32").ports(source), options)
    samples = "random" if options.first_samples is None else options.first_samples
    feeds = islice(source_feeds(source, graph, options, options.state, samples), _SPLIT_SAMPLES)
    source, renamed = split_outputs(source, feeds, options.state.values(), notes)

    def inherited(given: str | Mapping[str, str]) -> str | Mapping[str, str]:
        if isinstance(given, str):
            return given
        parts = {part: given[name] for name in renamed if name in given for part in renamed[name]}
        return parts | {name: value for name, value in given.items() if name not in renamed}

    return source, replace(
        options, io_layout=inherited(options.io_layout), io_dtype=inherited(options.io_dtype)
    )


def _with_int32_ports(program: Program, options: Options) -> Program:
    b, inputs, outputs = Builder(), dict(program.inputs), {}
    for name, old in program.inputs.items():
        if _becomes_int32(name, old, options.io_dtype):
            inputs[name] = Tensor("input", old.shape, "int32", attrs=old.attrs)
            _read_instead(program, old, inputs[name], name)
    for name, tensor in program.outputs.items():
        if _becomes_int32(name, tensor, options.io_dtype):
            b.sources = tensor.sources or (name,)
            is_widened = tensor.op == "cast" and tensor.inputs[0].dtype == "int32"
            tensor = tensor.inputs[0] if is_widened else b.cast(tensor, "int32")
        outputs[name] = tensor
    return Program(inputs, outputs)


def _becomes_int32(name: str, tensor: Tensor, io_dtype: str | Mapping[str, str]) -> bool:
    if isinstance(io_dtype, str):
        return io_dtype == "int32" and tensor.dtype == "int64"
    if io_dtype.get(name) == "int32" and tensor.dtype == "float32":
        raise ConversionError(
            f"{name!r} holds real numbers, and int32 is for integers such as token ids. "
            "Choose float32, float16, int8, uint8 or int16 for it in `io_dtype`."
        )
    return io_dtype.get(name) == "int32" and tensor.dtype != "int32"


def _read_instead(program: Program, old: Tensor, narrow: Tensor, name: str) -> None:
    """Replace `old` by its int32 form, with a cast back only for ops that need the old type."""
    b, pending = Builder(), [(old, narrow)]
    while pending:
        old, narrow = pending.pop()
        b.sources = (name,)
        widened = b.cast(narrow, old.dtype)
        if old.readers:
            program.replace(old, widened)
        for reader in widened.readers:
            b.sources = reader.sources
            if reader.op == "cast":
                program.replace(reader, b.cast(narrow, reader.dtype))
            elif reader.op == "gather" and reader.inputs[0] is not widened:
                program.replace(reader, b.like(reader, reader.inputs[0], narrow))
            elif is_move(reader) and len(reader.inputs) == 1:
                pending.append((reader, b.like(reader, narrow)))


def _with_state(inputs: Ports, outputs: Ports, options: Options) -> Ports:
    """The input ports, each state with the output whose bytes a device copies into it."""
    tied = dict(inputs)
    for name, fed_by in options.state.items():
        # A state holds no pixels, even where it looks like an image.
        port, other = replace(inputs[name], mean=None, std=None), outputs[fed_by]
        for what, own, others, fix in (
            ("shape", list(port.source_shape), list(other.source_shape), _SAME_SHAPE),
            ("type", port.source_dtype, other.source_dtype, "Check which output feeds it"),
            ("type", port.dtype, other.dtype, "Give both the same `io_dtype`"),
            ("layout", _layout(port), _layout(other), "Give both the same `io_layout`"),
        ):
            if own != others:
                raise ConversionError(
                    f"the state {name!r} has the {what} {own}, but the output {fed_by!r} that "
                    f"feeds it has {others}. {fix}."
                )
        tied[name] = replace(port, state=fed_by)
    return tied


def _layout(port: Port) -> str:
    return "nhwc" if port.nhwc else "source"
