"""The tensors and numbers that a module holds, wherever it holds them, and copies of modules."""

import copy
import logging
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from npubridge.errors import ConversionError
from npubridge.frontend.readers.aten.schemas import HALVES

_REGISTRIES = ("_parameters", "_buffers", "_modules")


def replace_leaves(root: Any, function: Callable[[str, Any], Any]) -> None:
    """Give each tensor and number, with its path, to the function, and store what it returns."""
    seen: dict[int, object] = {}

    def visit(value: Any, path: str) -> Any:
        if is_traceable_wrapper_subclass(value):
            return value
        if isinstance(value, torch.Tensor | int | float):
            return function(path, value)
        if isinstance(value, tuple):
            items = [visit(item, _joined(path, index)) for index, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
        is_code = callable(value) and not isinstance(value, torch.nn.Module)
        if id(value) in seen or is_code or isinstance(value, ModuleType | logging.Logger):
            return value
        seen[id(value)] = value
        slots: Any = (
            value if isinstance(value, dict | list | deque) else getattr(value, "__dict__", {})
        )
        for key in list(slots) if isinstance(slots, dict) else range(len(slots)):
            inner = path if key in _REGISTRIES else _joined(path, key)
            if (new := visit(old := slots[key], inner)) is not old:
                slots[key] = new
        return value

    visit(root, "")


def _joined(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def leaves(root: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}

    def collect(path: str, leaf: Any) -> Any:
        found[path] = leaf
        return leaf

    replace_leaves(root, collect)
    return found


def private_copy(root: Any) -> Any:
    """A copy on the CPU, without half floats, whose parameters share the original's memory."""
    shared: dict[int, Any] = {}
    try:
        parts = root.parameters() if isinstance(root, torch.nn.Module) else root.values()
        shared |= {id(x): x for x in parts if is_traceable_wrapper_subclass(x)}
        for x in leaves(root).values():
            if not isinstance(x, torch.Tensor) or id(x) in shared:
                continue
            if isinstance(x, torch.nn.Parameter):
                shared[id(x)] = torch.nn.Parameter(_plain(x), requires_grad=False)
                vars(shared[id(x)]).update(vars(x))
            # A tensor that was computed from weights, as by weight_norm, cannot be deep-copied.
            elif x.requires_grad or x.dtype in HALVES or not x.is_cpu:
                shared[id(x)] = _plain(x).clone()
        return copy.deepcopy(root, shared)
    except Exception as error:  # Copying runs the user's code.
        raise ConversionError(
            f"the module cannot be copied: {error!r}. Load its weights if it has none yet, or "
            "pass torch.export.export(module, example)."
        ) from error


def _plain(x: Any) -> Any:
    x = x.detach().cpu()
    return x.float() if x.dtype in HALVES else x
