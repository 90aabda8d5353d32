"""Fusions: named rules that make a graph smaller and keep its results."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from npubridge.errors import ConversionError
from npubridge.fusions import (
    activations,
    affine,
    convolutions,
    lookups,
    masks,
    movement,
    selections,
    windows,
)
from npubridge.ir.rewrite import Rule, RuleFunction, rule

Function = TypeVar("Function", bound=RuleFunction)

# These go first, while the source's patterns are still whole.
PATTERNS = (
    lookups.division_as_product,
    activations.hard_swish,
    activations.swish,
    activations.gelu,
    activations.hard_sigmoid,
    activations.inverse_root,
    activations.layer_norm,
    windows.roll,
    masks.idle_nan_guard,
)
# These keep the results that integers can hold, and so are for quantized ops only.
FOR_INTEGERS = (
    masks.finite_mask,
    masks.select_as_arithmetic,
    masks.nan_guard_as_product,
    lookups.plain_lookup,
    lookups.sine_as_lookup,
    activations.l2_norm,
)
WINDOWS = (windows.reverse_roll, windows.window_partition)
# These undo no lowering, so they also tidy up after a target's rewrites.
FOLDS = (
    affine.matmul_add,
    affine.affine_into_producer,
    affine.merge_affines,
    affine.affine_into_reader,
    activations.merge_clips,
    movement.hoist_above_view,
)
_OTHERS = (
    affine.scale_into_matmul,
    activations.hoist_clip,
    convolutions.conv_pointwise,
    convolutions.pad_into_window,
    selections.merge_selections,
    selections.select_before_view,
    selections.select_in_concat,
    selections.channels_into_producer,
    selections.channels_into_reader,
    selections.shuffle_into_weights,
    movement.expand_into_broadcast,
    movement.merge_concats,
    movement.transpose_into_matmul,
    movement.drop_repeated_pin,
)
_REGISTERED: dict[str, Rule] = {}
_WITHHELD: ContextVar[tuple[str, ...]] = ContextVar("withheld", default=())


def in_force(built_in: Iterable[Rule]) -> list[Rule]:
    """The built-in rules that no user's rule has replaced, and that are not withheld."""
    return [each for each in built_in if each.name not in (*_REGISTERED, *_WITHHELD.get())]


@contextmanager
def withholding(name: str) -> Iterator[None]:
    """Do without a built-in rule, which has changed the result of the model at hand."""
    token = _WITHHELD.set((*_WITHHELD.get(), name))
    try:
        yield
    finally:
        _WITHHELD.reset(token)


def is_withheld(name: str) -> bool:
    return name in _WITHHELD.get()


def registered() -> list[Rule]:
    return list(_REGISTERED.values())


def patterns() -> list[Rule]:
    return [*registered(), *in_force(PATTERNS)]


def fusions() -> list[Rule]:
    return [*patterns(), *in_force((*FOLDS, *_OTHERS))]


def register_fusion(*ops: str, name: str | None = None) -> Callable[[Function], Function]:
    """Add a rule for IR ops of these kinds; it runs before the built-in ones.

    It is called with a Builder and the op, and returns a tensor of equal value or None.
    It replaces a built-in fusion of the same name.
    """

    def register(function: Function) -> Function:
        new = rule(*ops, name=name)(function)
        if new.name in _REGISTERED:
            raise ConversionError(f"there is a fusion named {new.name!r} already. Pick a new name.")
        _REGISTERED[new.name] = new
        return function

    return register
