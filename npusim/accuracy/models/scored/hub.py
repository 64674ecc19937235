"""What a transformers model brings with it: its weights, and how to prepare and read its data."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from npusim.accuracy.data.samples import AudioProcessor, InputForm, Inputs
from npusim.accuracy.data.tokens import TOKEN_INPUTS
from npusim.accuracy.models.pretrained import load_model, load_processor, load_tokenizer
from npusim.accuracy.tasks.boxes import Detector
from npusim.base.errors import InputError
from npusim.networks.readers.hub.config import HubConfig
from npusim.networks.readers.torch.hub import model_class

_SOUND = ("ForCTC", "ForAudioClassification", "WhisperFor", "Wav2Vec2For", "HubertFor")
_TASKS = {"ObjectDetection": "map", "SemanticSegmentation": "miou", "CTC": "wer"}
_TASKS |= {"WhisperForConditionalGeneration": "wer", "ImageClassification": "top1"}
_WHOLE_CLIP = {"truncation": False, "padding": "longest", "return_attention_mask": True}


class HubParts(NamedTuple):
    form: InputForm
    task: str | None
    words: Callable[[Tensor], str] | None
    detector: Detector | None


def brings_processor(data: Any) -> bool:
    """Whether this is data that a hub model's processor prepares: a file, texts or pictures."""
    inputs = data[0] if isinstance(data, tuple) else data
    is_text = isinstance(inputs, list) and any(isinstance(each, str) for each in inputs[:1])
    is_file = isinstance(data, str) and not data.lower().endswith(".npz")
    return is_text or is_file or str(getattr(inputs, "dtype", "")).endswith("uint8")


def parts_of(config: HubConfig, given: InputForm, cuts_texts: bool = True) -> HubParts:
    """Each part is loaded only when it is needed: arrays of floats go in as they are."""
    values = config.values
    architecture = str((values.get("architectures") or [""])[0])
    task = next((name for end, name in _TASKS.items() if architecture.endswith(end)), None)
    tokenizer = cache(partial(load_tokenizer, config.source))
    images = cache(partial(load_processor, "AutoImageProcessor", config.source, backend="pil"))
    sound = cache(partial(load_processor, "AutoFeatureExtractor", config.source))
    names = {int(number): name for number, name in (values.get("id2label") or {}).items()}
    limit = values.get("max_position_embeddings") or values.get("n_positions") or np.inf

    def tokens(*texts: str) -> Inputs:
        most = min(tokenizer().model_max_length, limit, 10**9)
        cut = {"truncation": True, "max_length": most} if cuts_texts else {"verbose": False}
        return dict(tokenizer()(*texts, **cut, return_tensors="pt"))

    def pictures(some: list[Any]) -> Any:
        made = images()(some, return_tensors="pt")
        return dict(made) if task == "map" else made["pixel_values"]

    def heard(wave: np.ndarray) -> Inputs:
        is_long = len(wave) > getattr(sound(), "n_samples", len(wave))
        if is_long and task != "wer":
            raise InputError(f"a clip is past the model's limit of {sound().chunk_length} s")
        options = {"sampling_rate": sound().sampling_rate} | (_WHOLE_CLIP if is_long else {})
        return dict(sound()(wave, **options, return_tensors="pt"))

    def words(output: Tensor) -> str:
        if architecture.endswith("CTC"):
            return tokenizer().decode(output.argmax(-1).tolist())
        plainly = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return tokenizer().decode(output.long().tolist(), **plainly).strip()

    def detected(outputs: Mapping[str, Tensor], size: tuple[int, int]) -> Mapping[str, Tensor]:
        batch = SimpleNamespace(**{name: each[None] for name, each in outputs.items()})
        return images().post_process_object_detection(batch, threshold=0, target_sizes=[size])[0]

    form = replace(given, tokenizer=tokens, processor=pictures, class_names=names)
    form = replace(form, names=(*given.names, *TOKEN_INPUTS))
    if any(each in architecture for each in _SOUND):
        audio = AudioProcessor(lambda: sound().sampling_rate, heard)
        form = replace(form, audio=audio, class_names=None if task == "wer" else names)
    elif task == "top1" and not given.shape:
        side = values.get("image_size", 224)
        sides = side if isinstance(side, list | tuple) else (side, side)
        form = replace(form, shape=(values.get("num_channels", 3), *sides))
    elif task is None and "vocab_size" in values and not given.parts:
        form = replace(form, dtype=None)
    has_processor = task == "map" and any(config.file.parent.glob("*processor_config.json"))
    detector = (
        detected
        if has_processor or (task == "map" and config.source != str(config.file.parent))
        else None
    )
    return HubParts(
        replace(form, keeps_sizes=task == "map"), task, words if task == "wer" else None, detector
    )


def pretrained(config: HubConfig, architecture: str | None) -> nn.Module:
    return load_model(model_class(config.values, architecture), config.source, dtype="auto")
