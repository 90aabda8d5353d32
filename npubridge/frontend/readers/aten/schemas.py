"""What an op's schema says about its arguments."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

HALVES = (torch.float16, torch.bfloat16)
_aten = torch.ops.aten
# Ops in place whose plain form has another name, or other arguments.
_PLAIN_FORMS = {
    "zero_": torch.zeros_like,
    "normal_": _aten.normal_functional,
    # Without a chance, the plain form would take the tensor's values for it.
    "bernoulli_": lambda x, p=0.5, generator=None: _aten.bernoulli(x, p),
    "copy_": lambda target, source, non_blocking=False: source,
    "_index_put_impl_": lambda x, at, values, accumulate=False, unsafe=False: _aten.index_put(
        x, at, values, accumulate
    ),
}


def schema_of(func: Any) -> Any:
    return func._schema


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [x for item in value for x in tensors_in(item)] if isinstance(value, list | tuple) else []
    )


def _by_name(func: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = (each.name for each in schema_of(func).arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


def written_arguments(func: Any, args: Any, kwargs: Mapping[str, Any]) -> list[Any]:
    given = _by_name(func, args, kwargs)
    arguments = schema_of(func).arguments
    return tensors_in([given.get(a.name) for a in arguments if a.alias_info and a.is_write])


def has_out_argument(func: Any) -> bool:
    return any(each.is_out for each in schema_of(func).arguments)


def functional_form(func: Any, args: Any, kwargs: Mapping[str, Any]) -> Callable[[], Any] | None:
    """A call that returns what the op would write."""
    namespace, _, name = schema_of(func).name.partition("::")
    outs = {each.name for each in schema_of(func).arguments if each.is_out}
    if name in _PLAIN_FORMS:
        return partial(_PLAIN_FORMS[name], *args, **kwargs)
    if not outs:
        name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    if namespace != "aten" or not (outs or name != func.overloadpacket.__name__):
        return None
    keywords = {key: value for key, value in kwargs.items() if key not in outs}
    return partial(getattr(_aten, name), *args, **keywords) if hasattr(_aten, name) else None


def as_node(func: Any, args: Any, kwargs: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The op's tensors, with lists flattened, and its other arguments, with their defaults."""
    given, operands, attributes = _by_name(func, args, kwargs), [], {}
    for argument in schema_of(func).arguments:
        value = given.get(argument.name, argument.default_value)
        if "Tensor" in str(argument.type):
            items = value if isinstance(value, list | tuple) else [value]
            operands += [torch.tensor(v) if isinstance(v, int | float) else v for v in items]
        elif value is not None:
            attributes[argument.name] = _attribute(value)
    return operands, attributes


def _attribute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_attribute(item) for item in value]
    if isinstance(value, int | float | str):
        return int(value) if isinstance(value, bool) else value
    return str(value).removeprefix("torch.")


def has_fixed_shapes(func: Any, args: Any, kwargs: Mapping[str, Any]) -> bool:
    """Ops of other libraries are seldom tagged, so they are tried on tensors without values."""
    if func.namespace in ("aten", "prims", "quantized"):
        return True
    args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to("meta"), (args, kwargs))
    try:
        func(*args, **kwargs)
    except Exception:  # The op is another library's code.
        return False
    return True
