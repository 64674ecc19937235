"""Builds a transformers model with no weights, from the library's own code only."""

import inspect
import re
import warnings
from typing import TYPE_CHECKING, Any

from npusim.base.errors import InputError, check_limit, require, unknown_name
from npusim.base.privacy import hub_offline
from npusim.networks.readers.torch.examples import Example

if TYPE_CHECKING:
    from torch import nn

MAX_BLOCKS = 1024

_COUNTS_BLOCKS = re.compile(r"(layers?|depths?|blocks|experts)$")
# They can name a kernel to download and run, or weights to load.
_IGNORED_KEY = re.compile(r"^_|_implementation|^auto_map$|^quantization_config$|^use_pretrained")
_PRETRAINING_HEADS = ("ForMaskedLM", "ForPreTraining")
_IMAGE_SIDE = 224


def build_on_meta(
    values: dict[str, Any], architecture: str | None, causal: bool = False
) -> "nn.Module":
    """If `causal`, the model that generates text: a multimodal one's text model, if it has one."""
    values = with_backbone(_checked(values))
    kind = values.get("model_type")
    if not isinstance(kind, str):
        raise InputError("it has no model_type, so it isn't a transformers model's configuration")
    torch, transformers = require("torch", "accuracy"), require("transformers", "accuracy")
    if kind not in transformers.CONFIG_MAPPING:
        cause = unknown_name("model_type", kind, transformers.CONFIG_MAPPING.keys())
        raise InputError(f"{cause} (a model's own code is never run)")
    build = None if causal else _builder(transformers, values, architecture)
    try:
        with torch.device("meta"), hub_offline(), warnings.catch_warnings(action="ignore"):
            config = transformers.CONFIG_MAPPING[kind].from_dict(values)
            module: nn.Module = (build or _causal)(config, attn_implementation="eager")
    except Exception as error:  # each architecture checks its sizes in its own way
        raise InputError(f"transformers can't build it: {str(error).strip():.300}") from error
    for part in module.modules():  # this check looks at tokens, which the meta device hasn't
        if isinstance(part, transformers.PreTrainedModel):
            part.warn_if_padding_and_no_attention_mask = lambda *_: None
    return module


def with_backbone(values: dict[str, Any]) -> dict[str, Any]:
    """transformers would ask the hub whether a backbone's name is a repository's, or timm's."""
    name, options = values.get("backbone"), values.get("backbone_kwargs") or {}
    if not isinstance(name, str) or values.get("backbone_config") or not isinstance(options, dict):
        return values
    if "/" in name:
        cause = f"its backbone is another repository, {name!r:.80}, which npusim doesn't ask for"
        raise InputError(f"{cause}; put that one's config.json under `backbone_config`")
    if not options and values.get("use_timm_backbone", True):  # the family's own defaults
        return values
    timm = {"model_type": "timm_backbone", "backbone": name, **options}
    return values | {"backbone": None, "backbone_config": timm}


def _causal(config: Any, **options: str) -> "nn.Module":
    import transformers

    text: Any = getattr(config, "text_config", None)
    if type(text) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        if getattr(config, "tie_word_embeddings", False):  # the whole model's key decides
            text.tie_word_embeddings = True
        config = text
    if hasattr(config, "is_decoder"):  # or BERT and its kin would keep no cache
        config.is_decoder = True
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return _builder(transformers, {"architectures": config.architectures}, None)(
            config, **options
        )
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def _builder(transformers: Any, values: dict[str, Any], architecture: str | None) -> Any:
    found = model_class(values, architecture)
    return found.from_config if found is transformers.AutoModel else found._from_config


def model_class(values: dict[str, Any], architecture: str | None) -> Any:
    transformers = require("transformers", "accuracy")
    named = values.get("architectures")
    name = architecture or (str(named[0]) if isinstance(named, list) and named else None)
    if name is None or (architecture is None and name.endswith(_PRETRAINING_HEADS)):
        return transformers.AutoModel
    found: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(found, "__mro__", ()):
        cause = unknown_name("architecture", name, dir(transformers))
        raise InputError(cause, key=("reader", "architecture") if architecture else ())
    return found


def _checked(value: Any, key: str = "") -> Any:
    if isinstance(value, dict) and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])  # how transformers saves what JSON can't hold
    if isinstance(value, dict):
        return {k: _checked(v, k) for k, v in value.items() if not _IGNORED_KEY.search(k)}
    if isinstance(value, list):
        return [_checked(each, key) for each in value]
    if isinstance(value, int) and _COUNTS_BLOCKS.search(key):
        check_limit(key, value, MAX_BLOCKS)
    return value


def usual_inputs(module: "nn.Module") -> dict[str, Any]:
    """One request's inputs, for a transformers model of text, images or speech."""
    main = getattr(module, "main_input_name", None)
    config: Any = getattr(module, "config", None)
    vision = getattr(config, "vision_config", None)
    tokens = Example((1, "seq"), "int64")
    inputs: dict[str, Any]
    if main == "input_ids":
        inputs = {main: tokens}
    elif main == "pixel_values":
        inputs = {main: _image(vision or getattr(config, "encoder", config))}
    elif (
        main == "input_features"
        and hasattr(config, "num_mel_bins")
        and hasattr(config, "max_source_positions")
    ):
        frames = 2 * config.max_source_positions  # Whisper's second convolution strides
        inputs = {main: Example((1, config.num_mel_bins, frames))}
    else:
        shape = f"{{{main}: [1, ...]}}" if main else "[1, 3, 224, 224]"
        raise InputError(
            f"{type(module).__name__} needs example inputs, "
            f"as in reader: {{kind: torch, inputs: {shape}}}"
        )
    takes = inspect.signature(module.forward).parameters
    if vision is not None and {"input_ids", "pixel_values"} <= takes.keys():
        inputs = {"input_ids": tokens, "pixel_values": _image(vision)}
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = tokens
    return inputs


def _image(config: Any) -> Example:
    side = getattr(config, "image_size", None) or _IMAGE_SIDE
    sides = side if isinstance(side, list | tuple) else (side, side)
    return Example((1, getattr(config, "num_channels", 3), *sides))
