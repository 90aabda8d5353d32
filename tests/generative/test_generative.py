"""Language models, T5 and Whisper, against transformers' own generation and Google's runtime."""

import os
import pickle
import subprocess
import sys
import wave
from collections import Counter
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from npubridge import ConversionError, convert_generative
from npubridge.cli import main

pytest.importorskip("transformers")
import torch

from tests.generative.models import prompts, tiny_model, tiny_tokenizer

pytestmark = pytest.mark.slow
CACHE = 24
# The Python that has LiteRT-LM, if this one does not.
RUNTIME = os.environ.get("NPUBRIDGE_LITERT_LM_PYTHON") or (
    find_spec("litert_lm") and sys.executable
)


@cache
def converted(family, target="xnnpack", precision="float32", effort="fast", **others):
    return convert_generative(
        tiny_model(family),
        target,
        calibration=prompts(family, 9 if family in ("t5", "whisper") else 40),
        tokenizer=tiny_tokenizer(family),
        prefill_lengths=[16]
        if family in ("t5", "whisper")
        else [4, 8]
        if precision == "float32"
        else [8],
        cache_length=CACHE,
        precision=precision,
        effort=effort,
        **others,
    )


def expected(family, prompt, count, chat=False):
    """Greedy decoding by transformers, without any cache."""
    model, tokenizer = tiny_model(family), tiny_tokenizer(family)
    if family == "whisper":
        source = tokenizer(prompt, sampling_rate=16000, return_tensors="pt").input_features
    elif chat:
        message = [{"role": "user", "content": prompt}]
        source = tokenizer.apply_chat_template(message, return_tensors="pt")["input_ids"]
    else:
        source = tokenizer(prompt, return_tensors="pt").input_ids
    said = []
    while len(said) < count and 1 not in said:
        if model.config.is_encoder_decoder:
            logits = model(source, decoder_input_ids=torch.tensor([[0, *said]])).logits
        else:
            logits = model(torch.tensor([source[0].tolist() + said])).logits
        said.append(int(logits[0, -1].argmax()))
    return tokenizer.decode(said, skip_special_tokens=True)


@pytest.mark.parametrize(
    "family", ["llama", "qwen2", "qwen3", "gemma2", "gemma3_text", "gpt2", "t5", "whisper"]
)
def test_a_float_file_generates_what_transformers_does(family):
    result = converted(family)
    for prompt in prompts(family, 2, seed=1):
        assert result.generate(prompt, max_tokens=6, chat=False).strip() == expected(
            family, prompt, 6
        )
    language = result.report.language
    assert language["top_token_agreement"] == 1
    assert language["perplexity"] == pytest.approx(language["float_perplexity"], rel=1e-3)


def test_each_cache_is_written_once_and_keys_are_not_repeated():
    signatures = converted("llama").report.signatures
    assert list(signatures) == ["prefill_4", "prefill_8", "decode"]
    decode, prefill = (Counter(op.op for op in signatures[k].ops) for k in ("decode", "prefill_8"))
    assert (decode["DYNAMIC_UPDATE_SLICE"], decode["BATCH_MATMUL"], decode["TRANSPOSE"]) == (
        4,
        4,
        0,
    )
    # Prefill stops at the last layer's keys and values.
    assert (prefill["DYNAMIC_UPDATE_SLICE"], prefill["BATCH_MATMUL"]) == (4, 2)


def test_prompts_from_one_token_to_the_whole_cache():
    result, words = converted("llama"), " ".join(prompts("llama", 4, seed=2)).split()
    for length in (0, 3, 17, CACHE - 3, CACHE - 1):
        prompt, room = " ".join(words[:length]), CACHE - length
        assert result.generate(prompt, chat=False).strip() == expected("llama", prompt, room)
    with pytest.raises(ConversionError, match="larger `cache_length`"):
        result.generate(" ".join(words[:CACHE]), chat=False)
    copy = pickle.loads(pickle.dumps(result))
    assert copy.generate("w3 w4", max_tokens=5).strip() == expected("llama", "w3 w4", 5, chat=True)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_dynamic_file_has_its_weights_once_and_an_int8_cache(family):
    result = converted(family, precision="dynamic", effort="balanced")
    report = result.report
    assert list(report.signatures) == ["prefill_8", "decode"]
    assert report.language["top_token_agreement"] > 0.85
    ports = [p for each in report.signatures.values() for p in (*each.inputs, *each.outputs)]
    grids = {(p.dtype, p.scale, p.zero_point) for p in ports if p.name == "kv_cache_v_1"}
    assert [dtype for dtype, *_ in grids] == ["int8"]
    writes = [op for op in report.ops if op.op == "DYNAMIC_UPDATE_SLICE"]
    assert {op.dtype for op in writes} == {"int8"}
    file = schema.ModelT.InitFromPackedBuf(result.tflite, 0)
    stored = {
        t.buffer for g in file.subgraphs for t in g.tensors if t.type == schema.TensorType.INT8
    }
    weights = sum(len(file.buffers[index].data) for index in stored - {0})
    assert weights < 1.2 * tiny_model(family).num_parameters()


@pytest.mark.parametrize(("family", "target"), [("llama", "hexagon"), ("whisper", "apu")])
def test_each_step_of_a_static_file_is_one_subgraph(family, target):
    report = converted(family, target, "mixed").report
    assert [each.subgraphs for each in report.signatures.values()] == [1, 1]
    assert report.npu_mac_share > 0.99
    ports = [p for each in report.signatures.values() for p in (*each.inputs, *each.outputs)]
    grids = {(p.name, p.scale, p.zero_point) for p in ports if p.name.startswith(("kv", "cross"))}
    assert len(grids) == len({name for name, *_ in grids})
    assert report.language["top_token_agreement"] > 0.8


IN_LITERT_LM = """
import sys, litert_lm
path, plain, asked = sys.argv[1:]
with litert_lm.Engine(path, backend=litert_lm.Backend.CPU(), cache_dir=":nocache") as engine:
    with engine.create_session(apply_prompt_template=False, max_output_tokens=5) as session:
        session.run_prefill([plain])
        print(session.run_decode().texts[0])
    with engine.create_conversation(max_output_tokens=5) as conversation:
        print(conversation.send_message(asked)["content"][0]["text"])
"""


@pytest.mark.skipif(not RUNTIME, reason="needs litert-lm-api")
@pytest.mark.parametrize("settings", [{}, {"precision": "dynamic", "effort": "balanced"}])
def test_litert_lm_generates_from_the_bundle(settings, tmp_path):
    result, plain, asked = (
        converted("llama", **settings),
        prompts("llama", 1, seed=3)[0],
        "w7 w8 w9",
    )
    result.save(tmp_path / "tiny.litertlm")
    command = [RUNTIME, "-c", IN_LITERT_LM, tmp_path / "tiny.litertlm", plain, asked]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    own = [result.generate(plain, max_tokens=5, chat=False), result.generate(asked, max_tokens=5)]
    assert all(own)
    # The runtime decodes token by token, and this tokenizer keeps no spaces in its tokens.
    assert lines.replace(" ", "").splitlines() == [each.replace(" ", "") for each in own]


def test_the_commands_convert_a_folder_and_generate(tmp_path, capsys):
    tiny_model("llama").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "texts.txt").write_text("\n\n".join(prompts("llama", 8)))
    model, texts, bundle = (str(tmp_path / name) for name in ("model", "texts.txt", "m.litertlm"))
    flags = ["--precision=float32", "--cache-length=24", "--effort=fast", "--calibration", texts]
    assert main(["convert-generative", model, "-o", bundle, *flags]) == 0
    assert "top token agreement 100" in capsys.readouterr().out
    assert main(["generate", bundle, "w5 w6", "--max-tokens=4"]) == 0
    assert capsys.readouterr().out.strip() == expected("llama", "w5 w6", 4, chat=True)
    (tmp_path / "m.litertlm").write_bytes((tmp_path / "m.litertlm").read_bytes()[:200])
    assert main(["generate", bundle, "w5"]) == 2
    assert "is damaged" in capsys.readouterr().err


def test_a_wav_file_is_transcribed_from_the_command_line(tmp_path, capsys):
    tiny_model("whisper").save_pretrained(tmp_path / "model")
    tiny_tokenizer("whisper").save_pretrained(tmp_path / "model")
    converted("whisper").save(file := tmp_path / "whisper.tflite")
    with wave.open(str(tmp_path / "tone.wav"), "wb") as recording:
        recording.setparams((2, 2, 8000, 0, "NONE", ""))
        tone = 2**14 * np.sin(np.pi / 5 * np.arange(6000))
        recording.writeframes(np.repeat(tone, 2).astype("<i2").tobytes())
    flags = ["--tokenizer", str(tmp_path / "model"), "--max-tokens=4"]
    assert main(["generate", str(file), str(tmp_path / "tone.wav"), *flags]) == 0
    sound = (np.sin(np.pi / 10 * np.arange(12000)) / 2).astype(np.float32)
    assert capsys.readouterr().out.strip() == expected("whisper", sound, 4)
    with pytest.raises(ConversionError, match="Save an encoder-decoder as"):
        converted("whisper").save(tmp_path / "whisper.litertlm")
    with pytest.raises(ConversionError, match="Cut it into parts"):
        converted("whisper").generate(np.tile(sound, 2))


@pytest.mark.parametrize(("family", "name"), [("bloom", "BloomFor"), ("lfm2", "Lfm2For")])
def test_a_model_that_mixes_tokens_otherwise_is_refused_by_name(family, name):
    with pytest.raises(ConversionError, match=f"{name}CausalLM .* cannot be converted this way"):
        converted(family)


def test_code_that_comes_with_a_model_is_not_run(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ConversionError, match="is never run"):
        convert_generative(tmp_path, calibration=["a", "b"])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"calibration": "one text"}, "at least two texts"),
        ({"calibration": [np.zeros(9), np.zeros(9)]}, "reads text"),
        ({"cache_length": 65}, "from 2 to 64"),
        ({"prefill_lengths": [64]}, "fills the cache"),
        ({"prefill_lengths": []}, "Give integers"),
        ({"cache_dtype": "int4"}, "Choose from"),
        ({"tokenizer": None}, "Pass its `tokenizer`"),
    ],
)
def test_bad_arguments_are_explained(arguments, message):
    given = {"calibration": ["w1", "w2"], "tokenizer": tiny_tokenizer()} | arguments
    with pytest.raises(ConversionError, match=message):
        convert_generative(tiny_model("llama"), **given)


def test_the_callers_model_is_left_as_it_was():
    model = tiny_model("llama").half().train()
    convert_generative(
        model, calibration=["w1 w2", "w3 w4"], tokenizer=tiny_tokenizer(), effort="fast"
    )
    assert (model.dtype, model.training) == (torch.float16, True)
    assert model(torch.tensor([[4, 5]])).logits.shape == (1, 2, 512)
