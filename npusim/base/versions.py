"""Which simulator made a result: npusim's own files, and the libraries that it ran on."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from hashlib import file_digest, sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from npusim.base.errors import InputError
from npusim.base.storage import bundled

# Each library that reads an input or computes a figure, and those that they hand such work to.
# tests/test_packaging.py holds this list to setup.cfg.
_LIBRARIES = """
numpy scipy pandas numba llvmlite simpy pydantic quantiphy ruamel.yaml
torch torchvision torchaudio torchao transformers tokenizers sentencepiece tiktoken timm jinja2
safetensors torchmetrics faster-coco-eval pillow soundfile scikit-learn pymoo
onnx ml-dtypes protobuf onnxruntime onnxruntime-gpu onnxruntime-directml onnxruntime-openvino
ai-edge-litert ai-edge-litert-nightly flatbuffers
"""
LIBRARIES = tuple(_LIBRARIES.split())


def digest(facts: object) -> str:
    return sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]


def content_digest(file: Path) -> str:
    try:
        with file.open("rb") as opened:
            return file_digest(opened, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"can't read it: {error.strerror}", file) from None


def files_digest(files: Iterable[Path]) -> str:
    return digest(sorted((file.name, content_digest(file)) for file in files))


def _digest_on_disk() -> str:
    data = (file for each in ("networks", "npus") for file in bundled(each).rglob("*.*"))
    return files_digest([*Path(__file__).parents[1].rglob("*.py"), *data])


source_digest = cache(_digest_on_disk)
"""Of npusim's code and bundled data, so that an edit counts even without a new version."""


def simulator_digest() -> str:
    """After an edit, a process may run the old code, the new or both, so both digests count."""
    versions = sys.version_info[:2], *map(_version, LIBRARIES)
    return digest([source_digest(), _digest_on_disk(), versions])


@cache
def _version(library: str) -> str | None:
    with suppress(PackageNotFoundError):
        return version(library)
    return None
