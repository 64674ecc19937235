"""The files that a checkpoint keeps beside its `config.json`."""

import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from npusim.base.errors import InputError
from npusim.base.privacy import without_hub_telemetry
from npusim.networks.readers.hub.config import (
    HubConfig,
    check_hub_answers,
    http_status,
    is_hub_name,
    read_config,
)

_SOUNDS_QUANTIZED = re.compile(r"(?i)fp[48]|int[48]|w[48]a\d|awq")
_MOST_HEADER_BYTES = 10_000_000
_unanswered: set[str] = set()
"""The models whose file the hub couldn't be asked for."""


def file_beside(config: HubConfig, name: str, asks_hub: bool) -> tuple[Path, dict[str, Any]] | None:
    """Another JSON file in the same folder is a shape, which isn't the checkpoint's."""
    file = config.file.with_name(name)
    if config.file.name != "config.json":
        return None
    # transformers caches a model without this file. Weights that have no scales need none.
    is_missing = asks_hub and not file.is_file() and is_hub_name(config.source)
    if is_missing and (not any(file.parent.glob("*.safetensors")) or has_scaled_weights(config)):
        file = _fetched(config.source, name, file.parent.name) or file
    return (file, read_config(file)) if file.is_file() else None


def has_scaled_weights(config: HubConfig) -> bool:
    """By the names in the header of each file of weights, which follows its length."""
    for path in config.file.parent.glob("model*.safetensors"):
        with suppress(OSError), path.open("rb") as file:
            length = min(int.from_bytes(file.read(8), "little"), _MOST_HEADER_BYTES)
            if b'.weight_scale"' in file.read(length):
                return config.file.name == "config.json"
    return False


def is_unconfirmed(source: object) -> bool:
    """Whether it was read from the hub's cache, which may lack a file of its formats."""
    return isinstance(source, str) and source in _unanswered


@cache
def _fetched(model: str, name: str, revision: str) -> Path | None:
    import huggingface_hub as hub

    if hub.try_to_load_from_cache(model, name, revision=revision):  # it knows that there is none
        return None
    answers = False
    try:
        with without_hub_telemetry():
            check_hub_answers(model)
            answers = True
            return Path(hub.hf_hub_download(model, name, revision=revision))
    except Exception as error:  # the transport's errors differ between the client's versions
        is_absent = answers and 404 in (http_status(error), http_status(error.__cause__))
        if is_absent:
            return None
        if not (answers or _SOUNDS_QUANTIZED.search(model)):  # the cache needs no connection
            _unanswered.add(model)
            return None
        raise InputError(
            f"the hub can't be reached for its {name}, which may give its formats: "
            "name a folder that holds the model's files instead"
        ) from None
