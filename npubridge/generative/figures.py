"""How well a model's steps predict tokens, beside transformers' own float model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from npubridge.errors import ConversionError
from npubridge.generative import ports
from npubridge.generative.decoding import Context, Steps
from npubridge.generative.samples import Transcript
from npubridge.ir.tensor import Array
from npubridge.quantize.figure import agreement_db

_SAME_DB = 60.0  # float32 in another order stays far above this, and another formula far below


def own_logits(model: Any, transcript: Transcript, count: int) -> Array:
    """After each of the last tokens, by the model as its authors wrote it."""
    tokens, source = torch.tensor([transcript.tokens]), transcript.source
    if not source:
        return np.array(model(tokens, use_cache=False).logits[0, -count:].numpy())
    given = {"decoder_input_ids": tokens, "use_cache": False}
    if ports.SOURCE_MASK in source:
        given["attention_mask"] = torch.from_numpy(source[ports.SOURCE_MASK][0, 0] == 0).long()
    logits = model(torch.from_numpy(source[ports.SOURCE]), **given).logits
    return np.array(logits[0, -count:].numpy())


def require_same_model(model: Any, steps: Steps, transcript: Transcript) -> None:
    """A family may mix tokens or know their positions in some way that the steps have missed."""
    feed = transcript.feed(len(transcript.tokens) - 1, 1, steps.cache_length)
    got = steps.run(ports.DECODE, feed)[ports.LOGITS][0]
    if not (found := agreement_db(own_logits(model, transcript, 1), got)) >= _SAME_DB:
        raise unsupported(model, f"with a fixed cache, its logits agree only to {found:.0f} dB")


def unsupported(model: Any, cause: str) -> ConversionError:
    return ConversionError(
        f"{type(model).__name__} ({model.config.model_type}) cannot be converted this way: "
        f"{cause}. A model must mix tokens only through transformers' attention interface, and "
        "take their positions as an argument. Write its steps as modules, and give those to "
        "convert_subgraph as `signatures`."
    )


def language_figures(
    model: Any, steps: Steps, transcripts: Sequence[Transcript]
) -> dict[str, float]:
    """The file reads each opening at once, and the rest token by token, on its own caches."""
    rows = []
    for each in transcripts:
        context, targets = Context(steps), each.tokens[each.opening :]
        if each.source:
            context.encode(each.source)
        wanted = own_logits(model, each, len(targets) + 1)
        unread = each.tokens[: each.opening]
        for target, exact in zip(targets, wanted, strict=False):
            got, unread = context.read(unread), [target]
            rows.append((_loss(got, target), _loss(exact, target), got.argmax() == exact.argmax()))
    if not rows:
        return {}
    loss, float_loss, agreement = np.mean(rows, axis=0)
    return {
        "perplexity": round(float(np.exp(loss)), 3),
        "float_perplexity": round(float(np.exp(float_loss)), 3),
        "top_token_agreement": round(float(agreement), 4),
        "tokens": len(rows),
    }


def _loss(logits: Array, target: int) -> float:
    shifted = logits.astype(np.float64) - logits.max()
    return float(np.log(np.exp(shifted).sum()) - shifted[target])
