"""`--config FILE.toml`: a command's options in a file, which its flags override."""

import argparse
import difflib
import json
import tomllib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from npubridge.errors import ConversionError


def parse(
    parser: argparse.ArgumentParser,
    arguments: Sequence[str],
    commands: Collection[str],
    ignored: Collection[str] = (),
) -> argparse.Namespace:
    """Add --config to a command's parser, and parse.

    The file may have a table for each of the `commands`, and the `ignored` keys.
    """
    finder, keys = argparse.ArgumentParser(parser.prog, add_help=False), keys_of(parser)
    for each in (parser, finder):
        each.add_argument(
            "--config", type=Path, metavar="FILE.toml", help="options, which flags override"
        )
    if not (path := finder.parse_known_args(arguments)[0].config):
        return _parsed(parser, arguments, argparse.Namespace())
    table, skipped = _read(path), set(ignored) - set(keys)
    sections = {k: v for k, v in table.items() if k in commands and isinstance(v, dict)}
    shared = {k: v for k, v in table.items() if k not in sections and _key(k) not in skipped}
    values, by_name = {}, set()
    for key, value in (shared | sections.get(parser.prog.split()[-1], {})).items():
        action = option(parser, key, path)
        try:
            values[action.dest] = _value(action, value)
        except (argparse.ArgumentTypeError, TypeError, ValueError) as error:
            raise ConversionError(f"{path}: {key!r} cannot be {value!r}: {error}.") from error
        by_name |= {action.dest} if isinstance(value, dict) else set()
    _make_optional(parser, values)
    # Given a namespace that has them, argparse leaves out the defaults of these options.
    parsed = _parsed(parser, arguments, argparse.Namespace(**dict.fromkeys(values)))
    for dest, value in values.items():
        if (given := getattr(parsed, dest)) is None:
            setattr(parsed, dest, value)
        elif dest in by_name and all(isinstance(each, tuple) or "=" in each for each in given):
            setattr(parsed, dest, [*value, *given])  # Of two entries for a name, the last holds.
    return parsed


def _parsed(
    parser: argparse.ArgumentParser, arguments: Sequence[str], start: argparse.Namespace
) -> argparse.Namespace:
    """An optional positional may stand between flags only if parsed intermixed, which drops --."""
    read = parser.parse_args if "--" in arguments else parser.parse_intermixed_args
    return read(arguments, start)


def _make_optional(parser: argparse.ArgumentParser, dests: Collection[str]) -> None:
    """No flag is needed for what the file gives, and --no-NAME undoes a switch."""
    for action in _actions(parser):
        if action.dest in dests:
            action.required = False
            if not action.option_strings:
                action.nargs = action.nargs or "?"
        if action.const is True:
            flag = f"--no-{max(action.option_strings, key=len).lstrip('-')}"
            parser.add_argument(flag, dest=action.dest, action="store_false", default=False)


def keys_of(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Each option under the names of its flags, and a repeatable one also in the plural."""
    keys: dict[str, argparse.Action] = {}
    for action in _actions(parser):
        flags = [_key(flag[2:]) for flag in action.option_strings if flag.startswith("--")]
        if action.dest not in ("help", "config"):
            keys |= dict.fromkeys([*flags, action.dest], action)
    plurals = {f"{k}s": a for k, a in keys.items() if _repeats(a) and not k.endswith("s")}
    return plurals | keys


def option(parser: argparse.ArgumentParser, key: str, where: object) -> argparse.Action:
    keys = keys_of(parser)
    if _key(key) not in keys:
        nearest = difflib.get_close_matches(_key(key), keys, 1, 0)
        hint = f" The nearest is {nearest[0]!r}." if nearest else ""
        raise ConversionError(f"{where}: {parser.prog} has no option {key!r}.{hint}")
    return keys[_key(key)]


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ConversionError(f"cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ConversionError(f"{path} is not valid TOML: {error}.") from error


def _value(action: argparse.Action, value: Any) -> Any:
    if action.nargs == 0:
        if not isinstance(value, bool):
            raise TypeError("give true or false")
        return action.const if value else action.default
    if _repeats(action):
        return [_converted(action, text) for text in _entries(value)]
    if action.nargs in ("+", "*") and isinstance(value, list):
        return [_converted(action, _text(each)) for each in value]
    if isinstance(value, dict | bool):
        raise TypeError("give a string or a number")
    converted = _converted(action, _text(value))
    return [converted] if action.nargs in ("+", "*") else converted


def _entries(value: Any) -> Iterator[str]:
    """What would follow each use of a repeatable flag."""
    if isinstance(value, dict):
        for name, each in value.items():
            if each == {}:
                yield name
            elif isinstance(each, dict):
                yield from (f"{name}.{key}={text}" for key in each for text in _entries(each[key]))
            else:  # The brackets keep a list of one number apart from that number.
                yield f"{name}={json.dumps(each) if isinstance(each, list) else _text(each)}"
    elif isinstance(value, list) and all(isinstance(each, str) for each in value):
        yield from value
    else:
        yield _text(value)


def _text(value: Any) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)


def _converted(action: argparse.Action, text: str) -> Any:
    if "\0" in text:
        raise ValueError("it holds a null character")
    value = action.type(text) if callable(action.type) else text
    if action.choices and value not in action.choices:
        raise ValueError(f"choose from {list(action.choices)}")
    return value


def _key(name: str) -> str:
    return name.replace("-", "_")


# argparse has no public way to list a parser's options, or to tell their kinds.
def _actions(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return list(parser._actions)


def _repeats(action: argparse.Action) -> bool:
    return isinstance(action, argparse._AppendAction)
