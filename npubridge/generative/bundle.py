"""The .litertlm file that Google's LiteRT-LM loads: a model, its tokenizer and how to prompt it."""

import io
import json
import re
import struct
import tempfile
import zlib
from pathlib import Path

from google.protobuf.message import DecodeError

from npubridge.errors import ConversionError
from npubridge.files import read_file
from npubridge.generative.codec import Codec
from npubridge.generative.decoding import Steps
from npubridge.generative.loading import needing_the_extra

SUFFIX = ".litertlm"
NO_ENCODERS = "LiteRT-LM runs only causal language models. Save an encoder-decoder as .tflite."
# Only transformers knows these tags, which mark what to train on.
_TRAINING_TAGS = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")
# The runtime gives each message's content as a list of parts, and the templates expect a string.
_JOINING_PARTS = """
{%- set joined = namespace(messages=[]) -%}
{%- for each in messages -%}
  {%- set has_parts = each.content is defined and each.content and each.content is not string -%}
  {%- set text = each.content | map(attribute="text") | join if has_parts else none -%}
  {%- set joined.messages = joined.messages + [dict(each, content=text) if has_parts else each] -%}
{%- endfor -%}
{%- set messages = joined.messages %}"""
_SIZE_BYTES = 8  # before a compressed tokenizer


def packed(tflite: bytes, codec: Codec, steps: Steps) -> bytes:
    if steps.encoder_length is not None:
        raise ConversionError(NO_ENCODERS)
    if not hasattr(codec.tokenizer, "backend_tokenizer"):
        raise ConversionError(
            f"LiteRT-LM needs a tokenizer.json, which a {type(codec.tokenizer).__name__} lacks. "
            "Pass a fast tokenizer as `tokenizer`, or save the model as .tflite."
        )
    with needing_the_extra():
        import litert_lm_builder

    parts = {
        "metadata.pb": _metadata(codec, steps.cache_length),
        "tokenizer.json": codec.tokenizer.backend_tokenizer.to_str().encode(),
        "model.tflite": tflite,
    }
    builder, content = litert_lm_builder.LitertLmFileBuilder(), io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        for name, part in parts.items():
            Path(folder, name).write_bytes(part)
        metadata, tokenizer, model = (str(Path(folder, name)) for name in parts)
        builder.add_llm_metadata(metadata)
        builder.add_hf_tokenizer(tokenizer)
        builder.add_tflite_model(model, litert_lm_builder.TfLiteModelType.PREFILL_DECODE)
        builder.build(content)
    return content.getvalue()


def _metadata(codec: Codec, cache_length: int) -> bytes:
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    metadata, first = LlmMetadata(max_num_tokens=cache_length), codec.tokenizer.bos_token_id
    metadata.llm_model_type.generic_model.SetInParent()
    # The runtime puts this token before every text. A tokenizer may name one that it never uses.
    has_start = any(codec.tokens("a", chat=chat)[0] == first for chat in (False, codec.has_chat))
    if has_start:
        metadata.start_token.token_ids.ids.append(first)
    for token in codec.stop_tokens:
        metadata.stop_tokens.add().token_ids.ids.append(token)
    if codec.has_chat:
        start = codec.tokenizer.bos_token if has_start else ""
        metadata.jinja_prompt_template = _for_runtime(codec.tokenizer.get_chat_template(), start)
    return bytes(metadata.SerializeToString())


def _for_runtime(template: str, start: str) -> str:
    """The chat template, without the start token that the runtime has added already."""
    body, size = _TRAINING_TAGS.sub("", template).removesuffix("\n"), len(start)
    rest = f"chat[{size}:] if chat[:{size}] == {json.dumps(start, ensure_ascii=False)} else chat"
    return _JOINING_PARTS + '{% set chat %}{{ "" }}' + body + "{% endset %}{{ " + rest + " }}"


def unpacked(path: Path) -> tuple[bytes, Codec]:
    """The model and the tokenizer of a bundle that `packed` made."""
    with needing_the_extra():
        import tokenizers
        import transformers
        from litert_lm_builder import litertlm_peek
        from litert_lm_builder.litertlm_header_schema_py_generated import AnySectionDataType as Kind
        from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    content = read_file(path)
    try:
        table = litertlm_peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
        sections = map(table.Objects, range(table.ObjectsLength()))
        parts = {s.DataType(): content[s.BeginOffset() : s.EndOffset()] for s in sections}
        metadata = LlmMetadata.FromString(parts[Kind.LlmMetadataProto])
        described = zlib.decompress(parts[Kind.HF_Tokenizer_Zlib][_SIZE_BYTES:]).decode()
        tflite = parts[Kind.TFLiteModel]
    except (ValueError, LookupError, TypeError, struct.error, zlib.error, DecodeError) as error:
        raise ConversionError(
            f"{path} is damaged, or was not made by npubridge: {error!r}. Convert the model again."
        ) from error
    backend = tokenizers.Tokenizer.from_str(described)
    template = metadata.jinja_prompt_template
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template="{{ bos_token }}" + template if template else None,
        bos_token=next(map(backend.id_to_token, metadata.start_token.token_ids.ids), None),
    )
    stops = [token for each in metadata.stop_tokens for token in each.token_ids.ids]
    return tflite, Codec(tokenizer, {"eos_token_id": stops})
