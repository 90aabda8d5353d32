"""`npubridge convert-generative` and `npubridge generate`: language models and speech to text."""

from __future__ import annotations

import argparse
from pathlib import Path

from npubridge.cli import arguments
from npubridge.errors import ConversionError

_PASSED_ON = (
    *("prefill_lengths", "cache_length", "precision", "weight_bits", "cache_dtype", "effort"),
    *("tokenizer", "strict"),
)


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    summary = "convert a Hugging Face language model, or Whisper, to a file that generates"
    parser = commands.add_parser("convert-generative", help=summary, description=summary)
    parser.set_defaults(run=_convert)
    add = parser.add_argument
    add("model", help="a Hugging Face name or folder")
    add("--output", "-o", type=Path, required=True, metavar="OUT", help="a .litertlm or .tflite")
    add(
        "--calibration",
        type=Path,
        required=True,
        metavar="PATH",
        help="a file with a text on each line, or a folder of .txt or .wav files",
    )
    add("--target", "-t", default="xnnpack", help="xnnpack (default), hexagon, apu or another")
    arguments.add_plugin(parser)
    arguments.add_report(parser)
    add(
        "--prefill-length",
        dest="prefill_lengths",
        action="append",
        type=int,
        metavar="TOKENS",
        help="how many a prefill step or an encoder reads (default: 128); repeat it for several",
    )
    add("--cache-length", type=int, metavar="TOKENS", help="of prompt and answer (default: 1024)")
    add("--precision", help="by default, dynamic on xnnpack and mixed on an NPU")
    add("--weight-bits", type=int, default=8, metavar="BITS", help="8 (default) or 4")
    add("--cache-dtype", metavar="TYPE", help="int8, uint8, int16 or float32")
    add("--effort", default="balanced", help="fast, balanced (default) or best")
    add("--tokenizer", metavar="NAME", help="another name or folder than the model's")
    add("--strict", action="store_true", help="fail if any op stays on the CPU")

    summary = "generate text with a file that convert-generative wrote"
    parser = commands.add_parser("generate", help=summary, description=summary)
    parser.set_defaults(run=_generate)
    add = parser.add_argument
    add("file", type=Path, help="a .litertlm or .tflite file")
    add("prompt", help="a text, or for speech to text, a .wav file")
    add("--tokenizer", metavar="NAME", help="for a .tflite file: the model's name or folder")
    add("--max-tokens", type=int, default=128, metavar="N", help="the most to write (default: 128)")
    add(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="put the prompt in the chat template (default: if there is one)",
    )
    add("--language", metavar="CODE", help="of the speech, such as en (default: detect it)")


def _convert(parsed: argparse.Namespace) -> int:
    from npubridge.cli.terminal import progress_bar
    from npubridge.generative import bundle, convert_generative
    from npubridge.generative.loading import load_config

    arguments.require_distinct([parsed.calibration], [parsed.output, *parsed.report])
    arguments.load_plugins(parsed)
    prompts = _prompts(parsed.calibration)
    if (
        parsed.output.suffix.lower() == bundle.SUFFIX
        and load_config(parsed.model).is_encoder_decoder
    ):
        raise ConversionError(bundle.NO_ENCODERS)
    keywords = {key: getattr(parsed, key) for key in _PASSED_ON}
    with progress_bar() as progress:
        result = convert_generative(
            parsed.model, parsed.target, calibration=prompts, progress=progress, **keywords
        )
    for path in parsed.report:
        result.report.save(path)
    result.save(parsed.output)
    print(f"{result.report}\nWrote {', '.join(map(str, [parsed.output, *parsed.report]))}")
    return 0


def _prompts(path: Path) -> list[str | Path]:
    if not path.is_dir():
        return list(_text(path).splitlines())
    files = sorted(path.iterdir())
    recordings: list[str | Path] = [each for each in files if each.suffix.lower() == ".wav"]
    return recordings or [_text(each) for each in files if each.suffix.lower() == ".txt"]


def _text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ConversionError(f"{path} is not UTF-8 text: {error}. Save it as that.") from error


def _generate(parsed: argparse.Namespace) -> int:
    from npubridge.files import read_file
    from npubridge.generative import bundle, decoding
    from npubridge.generative.loading import load_codec

    if parsed.file.suffix.lower() == bundle.SUFFIX:
        tflite, codec = bundle.unpacked(parsed.file)
    elif parsed.tokenizer:
        tflite, codec = read_file(parsed.file), load_codec(parsed.tokenizer)
    else:
        raise ConversionError("a .tflite file holds no tokenizer. Name its model with --tokenizer.")
    settings = parsed.max_tokens, parsed.chat, parsed.language
    print(decoding.generate(decoding.file_steps(tflite), codec, parsed.prompt, *settings))
    return 0
