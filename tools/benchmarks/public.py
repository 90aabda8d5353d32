"""Models from Hugging Face, as PyTorch modules with positional inputs and one output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from . import BenchmarkError
from .running import Feed


@dataclass(frozen=True)
class PublicModel:
    module: Any
    kind: str  # of samples: "photos", "sentences" or "audio"
    example: Feed
    encode: Callable[[Any], Feed] | None = None  # a sentence, or a waveform
    sampling_rate: int = 0
    mean: Sequence[float] | None = None  # of pixels in 0..255
    std: Sequence[float] | None = None

    def export(self, path: Path) -> None:
        torch = import_module("torch")
        example = tuple(map(torch.from_numpy, self.example.values()))
        names = {"input_names": list(self.example), "output_names": ["output"]}
        torch.onnx.export(self.module, example, path, verbose=False, **names)


def load(name: str, tokens: int) -> PublicModel:
    """An image model, or the encoder of a text or speech model. Sentences are `tokens` long."""
    try:
        if name.startswith("timm/"):
            module = import_module("timm").create_model(f"hf-hub:{name}", pretrained=True).eval()
            config = module.pretrained_cfg
            return _for_photos(module, config["input_size"], config["mean"], config["std"])
        return _from_transformers(name, tokens)
    except ImportError as error:
        raise BenchmarkError(
            f"{error}. Models from Hugging Face need: pip install torch onnxscript timm "
            "transformers"
        ) from error
    except (OSError, ValueError) as error:
        raise BenchmarkError(
            f"there is no such file, and no such model could be loaded from Hugging Face: {error}"
        ) from error


def _for_photos(
    module: Any, shape: Sequence[int], mean: Sequence[float], std: Sequence[float]
) -> PublicModel:
    example = {"pixels": np.zeros((1, *shape), np.float32)}
    return PublicModel(
        module, "photos", example, mean=[255 * m for m in mean], std=[255 * s for s in std]
    )


def _from_transformers(name: str, tokens: int) -> PublicModel:
    transformers = import_module("transformers")
    model = transformers.AutoModel.from_pretrained(name).float()
    if model.config.is_encoder_decoder:
        model = model.get_encoder()

    if model.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        size = processor(np.zeros((256, 256, 3), np.uint8))["pixel_values"][0].shape
        module = _wrapped(model, _image_embedding)
        return _for_photos(module, size, processor.image_mean, processor.image_std)

    if model.main_input_name == "input_ids":
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

        def tokenize(sentence: str) -> Feed:
            row = tokenizer(sentence, padding="max_length", truncation=True, max_length=tokens)
            return {key: np.array([row[key]], np.int64) for key in ("input_ids", "attention_mask")}

        module = _wrapped(model, _sentence_embedding)
        return PublicModel(module, "sentences", tokenize("An example."), tokenize)

    if model.config.model_type == "whisper":
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        rate = extractor.sampling_rate

        def spectrogram(sound: np.ndarray) -> Feed:
            features = extractor(sound, sampling_rate=rate)["input_features"]
            return {"mel": np.asarray(features, np.float32)}

        module = _wrapped(model, lambda encoder, mel: encoder(mel).last_hidden_state)
        return PublicModel(module, "audio", spectrogram(np.zeros(rate)), spectrogram, rate)

    raise BenchmarkError(
        f"no samples can be made for its input {model.main_input_name!r}. Export the model to "
        "ONNX, and give that file with its samples in a .npz file."
    )


def _image_embedding(model: Any, pixels: Any) -> Any:
    outputs = model(pixels)
    return outputs.get("pooler_output", outputs.last_hidden_state)


def _sentence_embedding(model: Any, ids: Any, mask: Any) -> Any:
    """The mean over the real tokens, scaled to length 1, as in sentence-transformers."""
    states = model(input_ids=ids, attention_mask=mask).last_hidden_state
    kept = mask.unsqueeze(-1).to(states.dtype)
    mean = (states * kept).sum(1) / kept.sum(1).clamp(min=1e-9)
    return import_module("torch.nn.functional").normalize(mean)


def _wrapped(model: Any, forward: Callable[..., Any]) -> Any:
    members = {"forward": lambda self, *inputs: forward(self.model, *inputs)}
    module = type("Encoder", (import_module("torch.nn").Module,), members)()
    module.model = model
    return module.eval()
