"""The `signatures` argument: what each entry point sets for itself."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from npubridge.errors import ConversionError

OWN_ARGUMENTS = ("graph", "calibration", "shapes", "constants", "state", "inputs", "outputs")
# For `convert_generative`, in dynamic files. It marks the last signature as not to be written. Its
# samples alone judge and fit the weights, since it gives many results in one cheap pass.
GUIDE = "_guide"


def arguments_by_signature(given: Any, common: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each signature's arguments, with those that it does not set taken from the call."""
    example = '{"short": {"shapes": "1x32"}, "long": {"shapes": "1x128"}}'
    if not isinstance(given, Mapping) or not given:
        raise ConversionError(f"`signatures` must be a dict such as {example}, not {given!r}.")
    for key, own in given.items():
        if not isinstance(key, str) or not key or not key.isprintable() or "/" in key:
            raise ConversionError(f"a signature cannot be named {key!r}. Use a word without a /.")
        if not isinstance(own, Mapping):
            raise ConversionError(
                f"the signature {key!r} needs a dict of arguments, as in {example}, not {own!r}."
            )
        if unknown := [name for name in own if name not in (*OWN_ARGUMENTS, GUIDE)]:
            raise ConversionError(
                f"the signature {key!r} sets {unknown}, but it can set only {list(OWN_ARGUMENTS)}. "
                "Other arguments hold for the whole file."
            )
    return {key: {**common, **own} for key, own in given.items()}


@contextmanager
def in_signature(key: str | None) -> Iterator[None]:
    """Errors say which signature they are about."""
    try:
        yield
    except ConversionError as error:
        if key is None:
            raise
        raise ConversionError(f"in the signature {key!r}: {error}") from error
