"""Tiny random models of each family, with a tokenizer and texts that need no download."""

import numpy as np
import tokenizers
import torch
import transformers

WORDS = [f"w{number}" for number in range(508)]
SPECIAL = ["<s>", "</s>", "<pad>", "<user>"]
SIZES = {"vocab_size": 512, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
LLAMA = SIZES | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.15,
}
GEMMA = LLAMA | {
    "head_dim": 8,
    "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}
CONFIGS = {
    "llama": LLAMA | {"tie_word_embeddings": True},
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"head_dim": 8},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": GEMMA,
    "gpt2": SIZES | {"n_embd": 64, "n_layer": 2, "n_head": 4, "initializer_range": 0.15},
    "t5": SIZES | {"d_model": 64, "d_kv": 8, "d_ff": 96, "num_layers": 2, "num_heads": 4},
    "whisper": SIZES
    | dict.fromkeys(("encoder_layers", "decoder_layers", "encoder_attention_heads"), 2)
    | dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim", "max_target_positions"), 32)
    | {"decoder_attention_heads": 2, "num_mel_bins": 8, "max_source_positions": 50}
    | {"init_std": 0.3, "begin_suppress_tokens": None},
    "bloom": SIZES | {"hidden_size": 32, "n_layer": 1, "n_head": 2},
    "lfm2": LLAMA | {"layer_types": ["conv", "full_attention"]},
}
TEMPLATE = "<s>{% for m in messages %}<user> {{ m['content'] }} {% endfor %}w0"


def tiny_model(family):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    kind = {"t5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq"}.get(family, "CausalLM")
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 0
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(
        config, attn_implementation="eager"
    )
    if family == "t5":  # A random decoder with a tied head would only repeat its first token.
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    with torch.no_grad():  # Gains of one and biases of zero would hide a wrong fold.
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    return model.eval()


def tiny_tokenizer(family="llama"):
    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=TEMPLATE,
    )
    if family != "whisper":
        return tokenizer
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return transformers.WhisperProcessor(extractor, tokenizer)


def prompts(family, count, seed=0):
    random = np.random.default_rng(seed)
    if family == "whisper":
        tones = random.uniform(0.05, 1, (count, 1)) * np.arange(12000)
        return list((np.sin(tones) + 0.01 * random.normal(size=tones.shape)).astype(np.float32))
    return [" ".join(random.choice(WORDS, random.integers(6, 15))) for _ in range(count)]
