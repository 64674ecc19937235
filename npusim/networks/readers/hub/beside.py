"""The files that a checkpoint keeps beside its `config.json`."""

import re
from functools import cache
from pathlib import Path
from typing import Any

from npusim.errors import InputError
from npusim.networks.readers.hub.config import (
    HubConfig,
    check_hub_answers,
    http_status,
    is_hub_name,
    read_config,
)
from npusim.privacy import without_hub_telemetry

_SOUNDS_QUANTIZED = re.compile(r"(?i)fp[48]|int[48]|w[48]a\d|awq")


def file_beside(config: HubConfig, name: str, asks_hub: bool) -> tuple[Path, dict[str, Any]] | None:
    """Another JSON file in the same folder is a shape, which isn't the checkpoint's."""
    file = config.file.with_name(name)
    if config.file.name != "config.json":
        return None
    # Whatever brought the weights into the hub's cache brought this too.
    is_whole = file.is_file() or any(file.parent.glob("*.safetensors"))
    if asks_hub and not is_whole and is_hub_name(config.source):
        file = _fetched(config.source, name, file.parent.name) or file
    return (file, read_config(file)) if file.is_file() else None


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
        # A model in the cache needs no connection.
        if is_absent or not (answers or _SOUNDS_QUANTIZED.search(model)):
            return None
        raise InputError(
            f"the hub can't be reached for its {name}, which may give its formats: "
            "name a folder that holds the model's files instead"
        ) from None
