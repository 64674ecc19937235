"""Finds a Hugging Face `config.json` by hub name, folder or file. Imports no torch."""

import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from npusim.base.documents import MAX_NESTING, json_errors
from npusim.base.errors import InputError
from npusim.base.privacy import without_hub_telemetry
from npusim.base.storage import read_text

MAX_CONFIG_BYTES = 10_000_000
_HUB_TIMEOUT_S = 5
_HUB_NAME = re.compile(r"(\w[\w.-]*)/\w[\w.-]*")
_FILE_NAME = re.compile(
    r"(?i).*\.(csv|tsv|xlsx|txt|jsonl?|ya?ml|onnx|ort|tflite|pt[h2e]?|safetensors|bin|ckpt|gguf"
    r"|h5|keras|pb|pkl|np[yz]|py|zip|tar|gz)"
)


class HubConfig(NamedTuple):
    name: str
    """A short label for the model."""
    source: str
    """What `from_pretrained` takes: the hub name or the folder."""
    file: Path
    values: dict[str, Any]


def is_hub_name(source: Any) -> bool:
    """Whether it reads as `owner/model`, and not as a path to something that is missing."""
    match = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if match is None or _FILE_NAME.fullmatch(source):
        return False
    return not Path(match[1]).is_dir()


def is_in_hub_cache(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return is_hub_name(name) and isinstance(try_to_load_from_cache(name, "config.json"), str)


def find_config(source: Any) -> HubConfig | None:
    """None unless the source is a hub name, a JSON file, or a folder with a `config.json`."""
    if is_hub_name(source):
        file = _fetch_config(source)
        return HubConfig(source.split("/")[1], source, file, read_config(file))
    if not isinstance(source, Path):
        return None
    file = source / "config.json" if source.is_dir() else source
    if file.suffix.lower() != ".json" or not file.is_file():
        return None
    name = file.absolute().parent.name if file.name == "config.json" else file.stem
    return HubConfig(name, str(file.parent), file, read_config(file))


def read_config(file: Path) -> dict[str, Any]:
    text = read_text(file, MAX_CONFIG_BYTES)
    with json_errors(file):
        values = json.loads(text)
    if not isinstance(values, dict):
        raise InputError("expected a model's configuration, as keys and values", file)
    inner: list[Any] = [values]
    for _ in range(MAX_NESTING):
        parts = (each.values() if isinstance(each, dict) else each for each in inner)
        inner = [each for part in parts for each in part if isinstance(each, dict | list)]
    if inner:
        raise InputError(f"nesting is past the limit of {MAX_NESTING} levels", file)
    return values


@cache
def _fetch_config(name: str) -> Path:
    import huggingface_hub as hub

    try:
        again: dict[str, Any] = {}
        if isinstance(cached := hub.try_to_load_from_cache(name, "config.json"), str):
            with suppress(InputError):
                read_config(Path(cached))
                return Path(cached)
            again = {"force_download": True, "revision": Path(cached).parent.name}  # it is damaged
        with without_hub_telemetry():
            check_hub_answers(name)
            return Path(hub.hf_hub_download(name, "config.json", **again))
    except Exception as error:  # the transport's errors differ between the client's versions
        raise InputError(f"no such file or folder: {name}; {_hub_trouble(error)}") from None


def check_hub_answers(name: str) -> None:
    """A download retries for minutes, so ask once, briefly, whether it can succeed."""
    import huggingface_hub as hub

    hub.get_hf_file_metadata(hub.hf_hub_url(name, "config.json"), timeout=_HUB_TIMEOUT_S)


def http_status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _hub_trouble(error: Exception) -> str:
    status = http_status(error)
    if isinstance(error, ValueError):
        return "nor is it a valid hub name"
    if status in (401, 403, 404):
        return (
            f"nor does the Hugging Face hub give a model of that name (HTTP {status}): "
            "check the spelling or, for a gated model, log in"
        )
    return (
        f"and the Hugging Face hub can't be reached to look for it ({status or error}): "
        "name a folder that holds the model's config.json instead"
    )
