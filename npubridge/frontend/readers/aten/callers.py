"""The line of the user's code that calls an op, and whether that line only checks something."""

import ast
import inspect
import linecache
import os
import re
import traceback
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import FrameType

import torch

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_CHECKS = ("_check", "_assert")


def _is_users(file: str) -> bool:
    return not file.startswith((_TORCH, _OURS, "<eval_with_key>"))


def _frames() -> Iterator[FrameType]:
    """From the innermost out to the reader's call of the model."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not call_model.__code__:
        yield frame
        frame = frame.f_back


def call_model(model: object, /, *args: object, **kwargs: object) -> object:
    """Marks where the user's frames end."""
    assert callable(model)
    return model(*args, **kwargs)


def user_frame() -> FrameType | None:
    return next((frame for frame in _frames() if _is_users(frame.f_code.co_filename)), None)


def current_line() -> str:
    frame = user_frame()
    return _shown(frame.f_code.co_filename, frame.f_lineno) if frame else ""


def current_place() -> object:
    """Tells apart even two calls in one line."""
    frame = user_frame()
    return frame and (frame.f_code, frame.f_lasti)


def line_of_error(error: BaseException) -> str:
    return _innermost(
        (f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)
    )


def line_in_trace(text: str) -> str:
    """Of the stack trace that torch.export keeps with a node."""
    return _innermost((file, int(number)) for file, number in _FRAME.findall(text))


def _innermost(places: Iterable[tuple[str, int]]) -> str:
    own = [place for place in places if _is_users(place[0])]
    return _shown(*own[-1]) if own else ""


def _shown(file: str, number: int) -> str:
    code = linecache.getline(file, number).strip()
    return f"{os.path.basename(file)}:{number}" + (f" `{code}`" if code else "")


def is_checking() -> bool:
    """Whether the value that is being read can only decide to raise an error or to warn."""
    for frame in _frames():
        file = frame.f_code.co_filename
        if file == torch.__file__ and frame.f_code.co_name.startswith(_CHECKS):
            return True
        if not file.startswith(_OURS) and frame.f_lineno in _checking_lines(file):
            return True
        if _is_users(file):
            break
    return False


@lru_cache(32)
def _checking_lines(file: str) -> frozenset[int]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:  # The file has changed since it was imported.
        return frozenset()
    lines: set[int] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt) and _only_checks(node):
            lines.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return frozenset(lines)


def _only_checks(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.If):
        return all(map(_only_checks, [*statement.body, *statement.orelse]))
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        name = ast.unparse(statement.value.func)
        is_torch_check = name.startswith(tuple(f"torch.{check}" for check in _CHECKS))
        return is_torch_check or name.split(".")[-1] in ("print", "warn", "warning", "warning_once")
    return isinstance(statement, ast.Assert | ast.Raise)
