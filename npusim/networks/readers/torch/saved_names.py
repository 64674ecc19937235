"""What a checkpoint calls a traced model's modules, which transformers renames as it loads them."""

import re
from typing import Any

from transformers.core_model_loading import revert_weight_conversion

from npusim.networks.language.latent import Latent
from npusim.networks.language.template import Entry, is_quantizable
from npusim.networks.layer import Layer
from npusim.networks.readers.hub.quantization.module_names import MIXERS

_EXPERT = re.compile(r"(?<=experts\.)\d+(?=\.)")
_BLOCK = re.compile(r"(?<=\.)\d+(?=\.)")


def with_saved_names(model: Any, entry: Entry) -> Entry:
    """From one whose `modules` is the path that it was traced under."""
    work = entry.work
    if not (is_quantizable(work) if isinstance(work, Layer) else isinstance(work, Latent)):
        return entry
    (path,), role = entry.modules[0], work.role if isinstance(work, Layer) else "core"
    weights, names = dict(model.named_parameters(remove_duplicate=False)), MIXERS.get(role, "")
    inside = [f"{path}.{each}" for each in (*names.split(" + "), *["q_proj"] * (role == "q"))]
    paths = [each for each in inside if f"{each}.weight" in weights] or [path]
    modules = [module for each in paths for module in _saved(model, weights, each)]
    if entry.prefix:
        modules = [[_BLOCK.sub("{block}", name, count=1) for name in each] for each in modules]
    return entry._replace(modules=modules)


def _saved(model: Any, weights: dict[str, Any], path: str) -> list[list[str]]:
    key = path if path in weights else f"{path}.weight"
    if key not in weights:
        return [[path]]
    saved = revert_weight_conversion(model, {key: weights[key]})
    names = dict.fromkeys(_EXPERT.sub("{expert}", each).removesuffix(".weight") for each in saved)
    if key != path:
        return [[name, path] for name in names]
    return [[name, *_as_experts(name), path.rpartition(".")[0]] for name in names]


def _as_experts(name: str) -> list[str]:
    """Their holder. Quantizers also part experts that are saved as one tensor."""
    if "{expert}" in name:
        return [name.partition(".{expert}")[0]]
    holder, _, last = name.rpartition(".")
    return [holder, f"{holder}.{{expert}}.{last.removeprefix('gate_')}"]
