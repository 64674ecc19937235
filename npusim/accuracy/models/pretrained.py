"""Loads a model's parts through `transformers`, which is only ever given a folder.

Given a hub name, it would ask about more than the model's files, and would post the name of one
without safetensors to a public service, to have it converted. So npusim fetches the files itself.
"""

import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from npusim.base.errors import InputError, require
from npusim.base.privacy import hub_offline, without_hub_telemetry
from npusim.networks.readers.hub.config import (
    check_hub_answers,
    find_config,
    http_status,
    is_hub_name,
)
from npusim.networks.readers.torch.hub import with_backbone

Fetch = Callable[[str], Path | None]
"""Gives a file of the model by its name, or None if the model has none."""

_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_VOCABULARY = r"tokenizer\.json|tekken\.json|vocab\..*|.*\.model"
_ONLY_SAFETENSORS = (
    f"it has no {_WEIGHTS}, and weights in other formats are pickles, which npusim doesn't open; "
    "load it yourself, and give the module or a folder from its save_pretrained"
)


def load_model(auto: Any, source: str, **options: Any) -> Any:
    require("transformers.utils.logging", "accuracy").disable_progress_bar()

    def load(folder: Path) -> tuple[Any, Any]:
        values = _read(folder / "config.json")
        named = str(values.get("transformers_weights") or _WEIGHTS)
        if not any(folder.glob("*.safetensors")) or ".safetensors" not in named:
            raise FileNotFoundError(_ONLY_SAFETENSORS)
        if (completed := with_backbone(values)) != values:
            kinds = require("transformers", "accuracy").CONFIG_MAPPING
            options["config"] = kinds[values["model_type"]].from_dict(completed)
        plain = {"use_safetensors": True, "attn_implementation": "eager"}
        return _opened(auto, folder, **plain, output_loading_info=True, **options)

    module, loading = _loaded(source, load, r".*\.safetensors", _fetch_weights)
    missing = sorted(each for each in loading["missing_keys"] if not each.startswith("pooler."))
    if missing:
        raise InputError(f"it has no weights for {missing[0]}, which would be random", source)
    return module


def load_tokenizer(source: str) -> Any:
    auto = require("transformers", "accuracy").AutoTokenizer
    return _loaded(source, lambda x: _opened(auto, x), _VOCABULARY, _fetch_tokenizer)


def load_processor(kind: str, source: str, **options: Any) -> Any:
    """`kind` is transformers' class for pictures or for sound."""
    auto, cached = getattr(require("transformers", "accuracy"), kind), r".*processor_config\.json"
    return _loaded(source, lambda x: _opened(auto, x, **options), cached, _fetch_processor)


def _opened(auto: Any, folder: Path, **options: Any) -> Any:
    """No code that comes with a model is run."""
    return auto.from_pretrained(folder, trust_remote_code=False, local_files_only=True, **options)


def _loaded(
    source: str, load: Callable[[Path], Any], cached: str, fetch_part: Callable[[Fetch], None]
) -> Any:
    """With no connection if the hub's cache has the part, as a file like `cached` shows.

    Such a file is fetched after those that a load could silently do without.
    """
    folder = Path(source)
    with _blaming(source):
        if is_hub_name(source) and (config := find_config(source)):
            if any(re.fullmatch(cached, x.name) for x in config.file.parent.iterdir()):
                with suppress(OSError), hub_offline():  # or some files are still to be fetched
                    return load(config.file.parent)
            folder = _fetched(source, fetch_part)
        with hub_offline():
            return load(folder)


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:  # transformers, safetensors and the hub each raise their own
        raise InputError(f"can't load {source}: {str(error).strip():.400}") from None


def _fetched(name: str, fetch_part: Callable[[Fetch], None]) -> Path:
    """The cache's folder for the model's latest revision."""
    from huggingface_hub import hf_hub_download

    def fetch(file: str) -> Path | None:
        try:
            return Path(hf_hub_download(name, file, revision=folder.name))
        except Exception as error:  # a mirror's bare 404 comes wrapped, as a failure to connect
            if 404 in (http_status(error), http_status(error.__cause__)):
                return None
            raise

    with without_hub_telemetry():
        check_hub_answers(name)
        folder = Path(hf_hub_download(name, "config.json")).parent
        fetch_part(fetch)
    return folder


def _read(file: Path | None) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file else {}


def _fetch_weights(fetch: Fetch) -> None:
    named = str(_read(fetch("config.json")).get("transformers_weights"))
    fetch("generation_config.json")
    names = [named] if ".safetensors" in named else [_WEIGHTS, _SHARDS]
    found = next(filter(None, map(fetch, names)), None)
    if found and found.suffix == ".json":
        for shard in sorted(set(_read(found)["weight_map"].values())):
            fetch(shard)


def _fetch_tokenizer(fetch: Fetch) -> None:
    """Each class of tokenizer has its own names for its vocabulary."""
    from transformers.models.auto import tokenization_auto as known

    for file in ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"):
        fetch(file)
    values = _read(fetch("config.json")) | _read(fetch("tokenizer_config.json"))
    names = values.get("tokenizer_class"), known.TOKENIZER_MAPPING_NAMES.get(values["model_type"])
    classes = map(known.tokenizer_class_from_name, filter(None, names))
    own = [x for each in classes for x in getattr(each, "vocab_files_names", {}).values()]
    for file in dict.fromkeys(["tokenizer.json", "tokenizer.model", "tekken.json", *own]):
        fetch(file)


def _fetch_processor(fetch: Fetch) -> None:
    fetch("processor_config.json")
    fetch("preprocessor_config.json")
