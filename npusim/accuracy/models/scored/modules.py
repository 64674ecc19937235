"""The real network behind a stream's model: built in, a user's module, a file, or from the hub."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from npusim.accuracy.data.finding import open_data
from npusim.accuracy.data.pixels import PixelScale
from npusim.accuracy.data.samples import Data, InputForm, Inputs
from npusim.accuracy.data.tokens import TOKEN_INPUTS, unpadded
from npusim.accuracy.models.general.experts import open_experts
from npusim.accuracy.models.general.names import LayerNames
from npusim.accuracy.models.general.runner import Runnable
from npusim.accuracy.models.language.hooked import one_pass_program, speech_program
from npusim.accuracy.models.language.weights import DTYPES
from npusim.accuracy.models.scored import hub, quantized
from npusim.accuracy.models.scored.training import trained
from npusim.accuracy.settings import Accuracy
from npusim.accuracy.tasks.boxes import Detector
from npusim.base.errors import InputError, under_key
from npusim.hardware.formats import Formats
from npusim.networks.language.decoder import Decoder, SpeechDecoder
from npusim.networks.model import Model
from npusim.networks.readers.hub.config import HubConfig, find_config, is_in_hub_cache
from npusim.networks.readers.torch.copying import copy_module
from npusim.networks.readers.torch.examples import Example, map_examples
from npusim.networks.readers.torch.quantized import is_torchao, plain
from npusim.networks.zoo.trainable import RECIPES, TrainableReader

_NO_PIXELS = (
    "this scales pictures and arrays of bytes for a module or a file, and a hub model or a "
    "built-in one prepares its own"
)
_NO_BYTES = (
    "this scales pictures and arrays of bytes, and the data has neither; give pixels from 0 to 255 "
    "as uint8, or scale the numbers yourself, since without this key they go in as they are"
)


class ModelWithData(NamedTuple):
    data: Data
    load: Callable[[Inputs], Runnable]
    """Given the first sample. It may take long."""
    task: str | None = None
    """Where the kind of model tells it."""
    words: Callable[[torch.Tensor], str] | None = None
    detector: Detector | None = None
    input_name: str | int = 0
    """Of data that is one tensor."""
    is_built_in: bool = False


def open_subject(
    model: Model, settings: Accuracy, formats: Formats, device: torch.device
) -> ModelWithData:
    source, names = model.source, partial(LayerNames, model.network(model.passes(1)[0]).layers)
    program = partial(_program, names, formats, device)
    if TrainableReader.claims(source):
        if settings.pixels:
            raise InputError(_NO_PIXELS, key=("accuracy", "pixels"))
        return _built_in(source, settings.data, program)
    is_module, kind = isinstance(source, nn.Module), getattr(model.reader, "kind", None)
    is_file = kind in ("onnx", "tflite")
    config = config_of(source) if is_module else None if is_file else find_config(source)
    if not (is_module or is_file or config):
        raise InputError(
            f"{model.name} has only shapes, and so no accuracy; that takes {', '.join(RECIPES)}, "
            "a hub model, a torch.nn.Module, or an ONNX or TFLite file",
            key=("accuracy",),
        )
    if settings.data is None:
        raise InputError(f"say which data to score {model.name} on", key=("accuracy", "data"))
    if is_file:
        from npusim.accuracy.models.files.opening import open_file

        form, load = open_file(model, names, device)
        return ModelWithData(_opened(settings, form), lambda _: load())
    form, input_name = form_of(source, getattr(model.reader, "inputs", None))
    task, words, detector = None, None, None
    is_perplexity = settings.metric == "perplexity"
    if config:
        form, task, words, detector = hub.parts_of(config, form, cuts_texts=not is_perplexity)
    data = _opened(settings, form)
    if is_perplexity and (limit := _context_limit(model)):
        with under_key("accuracy", "data"):
            data = unpadded(data, form.names if is_module else TOKEN_INPUTS, limit, not is_module)
    parts = data, task, words, detector, input_name
    if is_module:
        return ModelWithData(parts[0], lambda first: program(_copied(source), first), *parts[1:])
    assert config
    if isinstance(model, Decoder):
        make = speech_program if isinstance(model, SpeechDecoder) else one_pass_program
        return ModelWithData(parts[0], lambda _: make(model, formats, device), *parts[1:])
    built = partial(hub.pretrained, config, getattr(model.reader, "architecture", None))
    return ModelWithData(parts[0], lambda first: program(built(), first), *parts[1:])


def _context_limit(model: Model) -> float | None:
    """In tokens, if it is one of transformers' causal language models."""
    if isinstance(model, Decoder):
        return None if model.has_encoder else model.shape.positions
    module: Any = model.source
    if not getattr(module, "can_generate", bool)() or module.config.is_encoder_decoder:
        return None
    return getattr(module.config.get_text_config(), "max_position_embeddings", None) or inf


def config_of(module: nn.Module) -> HubConfig | None:
    """A transformers model that was loaded by name or from a folder has its processor there."""
    name = getattr(module, "name_or_path", None)
    if not isinstance(name, str) or not hasattr(module, "save_pretrained"):
        return None
    # The name may be that of a folder that has gone, which is no business of the hub's.
    config = find_config(name if is_in_hub_cache(name) else Path(name)) if name else None
    values = module.config.to_dict() | {"architectures": [type(module).__name__]}  # type: ignore
    return config and config._replace(values=values)


def _program(
    names: Callable[[], LayerNames],
    formats: Formats,
    device: torch.device,
    module: nn.Module,
    first: Inputs,
) -> Runnable:
    """16-bit weights stay as they are, if that is the format of the activations."""
    open_experts(module.eval())
    scales, is_traceable = quantized.own_scales(module, first), quantized.unwrap_torchao(module)
    types = {each.dtype for each in module.parameters() if each.is_floating_point()}
    dtype = types.pop() if types == {DTYPES.get(formats.activations)} else torch.float32
    context = partial(quantized.float_arithmetic, device=device)
    program = Runnable(module.to(device, dtype), names, context=context, scales=scales, dtype=dtype)
    return replace(program, is_traceable=is_traceable and dtype == torch.float32)


@torch.no_grad()
def _copied(module: nn.Module) -> nn.Module:
    """torchao's weights can't be converted in place, so they are swapped as they are copied."""
    swaps: dict[int, Any] = {}
    for weight in filter(is_torchao, module.parameters()):
        swaps[id(weight)] = nn.Parameter(plain(weight), False)
        swaps[id(weight)].torchao_weight = weight
    return copy_module(module, swaps)


def _opened(settings: Accuracy, form: InputForm) -> Data:
    scale = PixelScale(settings.pixels)
    form = form.with_pixels(scale) if settings.pixels else form
    with under_key("accuracy", "data"):
        data = open_data(settings.data, replace(form, has_classes=False))
        if settings.pixels:
            data.test.load(torch.arange(1).numpy())
    if settings.pixels and not scale.is_used:
        raise InputError(_NO_PIXELS if form.processor else _NO_BYTES, key=("accuracy", "pixels"))
    return data


def _built_in(name: str, given: Any, program: Callable[..., Runnable]) -> ModelWithData:
    recipe = RECIPES[name]
    form = InputForm((1, recipe.side, recipe.side), resizes=True)
    with under_key("accuracy", "data"):
        data = open_data(recipe.data if given is None else given, form)
        training = data.training or open_data(recipe.data, form).training
    assert training is not None

    def load(first: Inputs) -> Runnable:
        return program(trained(name, training), first)

    return ModelWithData(data._replace(training=training), load, "top1", is_built_in=True)


def form_of(source: Any, inputs: Any) -> tuple[InputForm, str | int]:
    """From a reader's example inputs, if it has any. Also gives the key of a lone input."""
    examples: list[Example] = []
    map_examples(examples.append, inputs)
    keys: list[Any] = list(inputs) if isinstance(inputs, dict) else list(range(len(examples)))
    if len(keys) != len(examples) or any(
        each.shape[:1] not in ((1,), ("batch",)) for each in examples
    ):
        cause = "real inference takes tensors, in a list or by name, whose first axis is 1"
        raise InputError(cause, key=("reader", "inputs"))
    parts = dict(zip(keys, map(_form, examples), strict=True))
    has_names = isinstance(source, nn.Module) and not isinstance(source, torch.jit.ScriptModule)
    names = tuple(inspect.signature(source.forward).parameters if has_names else keys)
    whole = parts[keys[0]] if len(keys) == 1 else InputForm()
    return replace(whole, parts=parts, names=names), keys[0] if keys else 0


def _form(example: Example) -> InputForm:
    sizes = None if "seq" in example.shape else tuple(map(int, example.shape[1:]))
    is_whole = example.dtype is not None and "float" not in example.dtype
    return InputForm(sizes, dtype=getattr(torch, str(example.dtype)) if is_whole else torch.float32)


def first_inputs(module: nn.Module, data: Any) -> Any:
    """For a module that comes with data: its first sample, as a reader's example inputs."""
    form, config = form_of(module, None)[0], config_of(module)
    if config and hub.brings_processor(data):
        return None
    is_detector = isinstance(data, str) and any(Path(data).glob("*.json"))
    form = replace(form, has_classes=False, keeps_sizes=is_detector)
    first, _ = open_data(data, form).test.load(torch.arange(1).numpy())
    weight = next((each for each in module.parameters() if each.is_floating_point()), None)

    def own(given: torch.Tensor) -> torch.Tensor:
        return given.to(weight) if weight is not None and given.is_floating_point() else given

    if isinstance(first, dict):
        given = {key: own(each) for key, each in first.items()}
        return list(given.values()) if 0 in given else given
    looks_up = any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())
    is_tokens = looks_up and first.dim() == 2 and bool((first == first.round()).all())
    return first.long() if is_tokens else own(first)
