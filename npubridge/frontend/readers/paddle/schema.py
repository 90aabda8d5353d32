"""The protobuf messages of Paddle's files, as far as an inference model uses them."""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# (number, name, type); a star marks a repeated field. Text is read as bytes and enums as numbers,
# so that odd values reach the reader, which can say what is wrong with them.
_MESSAGES = {
    "Program": [(1, "blocks", "Block*")],
    "Block": [(3, "variables", "Variable*"), (4, "ops", "Op*")],
    "Variable": [(1, "name", "bytes"), (2, "type", "VariableType"), (3, "persistable", "bool")],
    "VariableType": [(1, "kind", "int32"), (3, "dense", "DenseTensor")],
    "DenseTensor": [(1, "tensor", "Tensor")],
    "Tensor": [(1, "dtype", "int32"), (2, "dims", "int64*")],
    "Op": [
        (1, "inputs", "Slot*"),
        (2, "outputs", "Slot*"),
        (3, "type", "bytes"),
        (4, "attributes", "Attribute*"),
    ],
    "Slot": [(1, "name", "bytes"), (2, "variables", "bytes*")],
    "Scalar": [(2, "flag", "bool"), (3, "integer", "int64"), (4, "real", "double")],
}
# The field that holds an attribute's value, by its type code.
_ATTRIBUTE_VALUES = {
    0: (3, "int", "int32"),
    1: (4, "float", "float"),
    2: (5, "string", "bytes"),
    3: (6, "ints", "int32*"),
    4: (7, "floats", "float*"),
    5: (8, "strings", "bytes*"),
    6: (10, "bool", "bool"),
    7: (11, "bools", "bool*"),
    8: (12, "block", "int32"),
    9: (13, "long", "int64"),
    10: (14, "blocks", "int32*"),
    11: (15, "longs", "int64*"),
    12: (16, "doubles", "double*"),
    13: (17, "variable", "bytes"),
    14: (18, "variables", "bytes*"),
    15: (19, "double", "double"),
    16: (20, "scalar", "Scalar"),
    17: (21, "scalars", "Scalar*"),
}
_MESSAGES["Attribute"] = [(1, "name", "bytes"), (2, "type", "int32"), *_ATTRIBUTE_VALUES.values()]

ATTRIBUTE_FIELDS = {code: name for code, (_, name, _) in _ATTRIBUTE_VALUES.items()}
DTYPES = {
    0: "bool",
    1: "int16",
    2: "int32",
    3: "int64",
    4: "float16",
    5: "float32",
    6: "float64",
    20: "uint8",
    21: "int8",
    22: "bfloat16",
}


def _message_classes(*names: str) -> list[Any]:
    field_type = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, name, declared in fields:
            kind = declared.removesuffix("*")
            label = field_type.LABEL_OPTIONAL if kind == declared else field_type.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = field_type.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = field_type.Type.Value(f"TYPE_{kind.upper()}")
    # A pool of our own cannot clash with Paddle's, should that be imported too.
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return [message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in names]


ProgramDesc, TensorDesc = _message_classes("Program", "Tensor")
