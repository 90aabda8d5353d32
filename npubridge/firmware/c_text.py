"""Values as C source text."""

import string
from collections.abc import Iterable

_PLAIN = frozenset((string.ascii_letters + string.digits + " _-.:/").encode())
_HEX = [f"0x{value:02x}," for value in range(256)]
_BYTES_PER_LINE = 16


def c_string(text: str) -> str:
    """A string literal. Octal escapes have a fixed length, so no text can end or extend one."""
    return '"' + "".join(chr(b) if b in _PLAIN else f"\\{b:03o}" for b in text.encode()) + '"'


def c_float(value: float) -> str:
    return f"{value:.8e}f"


def c_list(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def c_bytes(content: bytes) -> str:
    """The lines between the braces of a byte array."""
    rows = (content[i : i + _BYTES_PER_LINE] for i in range(0, len(content), _BYTES_PER_LINE))
    return "\n".join("  " + " ".join(map(_HEX.__getitem__, row)) for row in rows)


def c_array(name: str, content: bytes) -> str:
    return f"static const uint8_t {name}[{len(content)}] = {{\n{c_bytes(content)}\n}};"
