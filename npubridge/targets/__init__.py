"""The built-in targets, and users' own by name."""

import re

from npubridge.errors import ConversionError
from npubridge.targets.arm.ethos_u import ETHOS_U, ETHOS_U55, ETHOS_U65, ETHOS_U85
from npubridge.targets.coral.edgetpu import EDGETPU
from npubridge.targets.litert.xnnpack import XNNPACK
from npubridge.targets.mediatek.apu import APU, APU_LEGACY
from npubridge.targets.qualcomm.hexagon import HEXAGON
from npubridge.targets.target import Constraint, Target
from npubridge.targets.toolchain import CompilerOutcome, Toolchain
from npubridge.targets.verisilicon.vx import VERISILICON

__all__ = [
    "BUILT_IN",
    "CompilerOutcome",
    "Constraint",
    "Target",
    "Toolchain",
    "get_target",
    "register_target",
    "toolchain_of",
]
BUILT_IN = (
    APU,
    APU_LEGACY,
    EDGETPU,
    ETHOS_U,
    ETHOS_U55,
    ETHOS_U65,
    ETHOS_U85,
    HEXAGON,
    VERISILICON,
    XNNPACK,
)
_REGISTERED: dict[str, Target] = {}


def _without_separators(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def get_target(name: str | Target) -> Target:
    """The target of that name, in any case and with or without hyphens. Users' own come first."""
    if isinstance(name, Target):
        return name
    if target := _REGISTERED.get(str(name).lower()):
        return target
    known = (*_REGISTERED.values(), *BUILT_IN)
    for target in known:
        if _without_separators(target.name) == _without_separators(str(name)):
            return target
    names = list(dict.fromkeys(target.name for target in known))
    raise ConversionError(f"there is no target {name!r}. Choose from {names}.")


def register_target(target: Target) -> Target:
    """Make a target known by its name, as the command line needs. It may hide a built-in one."""
    if target.name.lower() in _REGISTERED:
        raise ConversionError(f"there is a target named {target.name!r} already. Pick a new name.")
    _REGISTERED[target.name.lower()] = target
    return target


def toolchain_of(target: Target) -> type[Toolchain] | None:
    """The target's own compiler, or the built-in one that it names."""
    known = (each.toolchain for each in (target, *BUILT_IN))
    return next((each for each in known if each and each.name == target.compiler), None)
