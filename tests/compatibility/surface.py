"""The public functions, classes and flags of whichever npubridge is imported, as JSON."""

import contextlib
import dataclasses
import inspect
import io
import re

import npubridge
from npubridge.cli import main

COMMANDS = ("convert", "check", "inspect", "ops", "bundle", "validate", "firmware", "demo")


def parameters(function):
    """The names that go by position, all names, and those that a call must give."""
    listed = inspect.signature(function).parameters.values()
    named = [each for each in listed if not each.kind.name.startswith("VAR")]
    return {
        "by position": [each.name for each in named if each.kind != each.KEYWORD_ONLY],
        "all": [each.name for each in named],
        "required": [each.name for each in named if each.default is each.empty],
    }


def flags(command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([command, "--help"])
    lines = re.findall(r"(?m)^  (-.*?)(?:  |$)", shown.getvalue())
    return sorted(
        {flag for line in lines for flag in re.findall(r"(?<![\w-])--?[a-z][\w-]*", line)}
    )


def surface():
    functions, members = {}, {}
    for name in npubridge.__all__:
        public = getattr(npubridge, name)
        if not inspect.isclass(public):
            functions[name] = parameters(public)
            continue
        fields = dataclasses.fields(public) if dataclasses.is_dataclass(public) else ()
        names = {*(field.name for field in fields), *dir(public)}
        members[name] = sorted(each for each in names if not each.startswith("_"))
        for member in ["__init__", *members[name]]:
            if inspect.isfunction(getattr(public, member, None)):
                functions[f"{name}.{member}"] = parameters(getattr(public, member))
    return {"functions": functions, "members": members, "flags": {c: flags(c) for c in COMMANDS}}
