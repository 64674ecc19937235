"""Digests of code and of Python objects, the same in every process."""

import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from hashlib import sha256
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import numpy as np

import npusim
from npusim.explore.inputs import content_digest
from npusim.storage import bundled

PLAIN = frozenset({type(None), bool, int, float, str, bytes, complex})
_LIBRARIES = ("numpy", "scipy", "torch", "transformers", "onnx", "pymoo", "scikit-learn")
_LIBRARY_FOLDERS = tuple(sysconfig.get_path(each) for each in ("stdlib", "purelib", "platlib"))
_BOOKKEEPING = ("__pydantic", "_abc", "__signature", "__hash__", "__annotate", "model_config")


def digest(facts: object) -> str:
    return sha256(repr(facts).encode(errors="backslashreplace")).hexdigest()[:32]


def _digest_on_disk() -> str:
    package = Path(npusim.__file__).parent
    files = {file.relative_to(package).as_posix(): file for file in package.rglob("*.py")}
    for folder in (bundled("networks"), bundled("npus")):
        files |= {file.name: file for file in folder.rglob("*.*")}
    return digest([(name, content_digest(files[name])) for name in sorted(files)])


source_digest = cache(_digest_on_disk)
"""Of npusim's code and bundled data, so that an edit counts even without a new version."""


def simulator_digest() -> str:
    """After an edit, a process may run the old code, the new or both, so both digests count."""
    return digest([source_digest(), _digest_on_disk(), _library_versions()])


@cache
def _library_versions() -> list[tuple[str, str]]:
    versions = []
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append((library, version(library)))
    return versions


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == npusim.__name__


def is_installed(module_name: str) -> bool:
    """Whether it is a library, as opposed to a script, a notebook or a module beside them."""
    module = sys.modules.get(module_name)
    if module_name == "__main__" or module is None:
        return False
    file = getattr(module, "__file__", None) or _LIBRARY_FOLDERS[0]
    is_npusim = module_name.partition(".")[0] == npusim.__name__
    return is_npusim or file.startswith(_LIBRARY_FOLDERS) or "site-packages" in Path(file).parts


def object_digest(thing: Any) -> str:
    """Of a user's class or object: its code, the globals that the code names, and its data.

    What can't be looked into gets a digest that never comes again, so it is never taken for old.
    """
    try:
        return digest(_Walk().facts(thing))
    except Exception:  # the user's own objects may raise anything
        return uuid4().hex


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}

    def facts(self, thing: Any) -> Any:
        if type(thing) in PLAIN:
            return thing
        if type(thing) in (tuple, list):
            return [self.facts(each) for each in thing]
        if isinstance(thing, set | frozenset):
            return sorted(repr(_Walk().facts(each)) for each in thing)
        if id(thing) in self._seen:
            return "again", self._seen[id(thing)][0]
        self._seen[id(thing)] = len(self._seen), thing
        return self.facts(self._parts(thing))

    def _parts(self, thing: Any) -> Any:
        if isinstance(thing, ModuleType):
            return _module_facts(thing.__name__)
        if isinstance(thing, type | FunctionType):
            if is_installed(thing.__module__):
                return thing.__qualname__, _module_facts(thing.__module__)
            return _class_parts(thing) if isinstance(thing, type) else _function_parts(thing)
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names
        if isinstance(thing, Mapping):
            return list(thing.items())
        if hasattr(thing, "detach") and hasattr(thing, "untyped_storage"):
            flat = thing.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8)
            return str(thing.dtype), tuple(thing.shape), flat.numpy()
        if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            return str(thing.dtype), thing.shape, sha256(thing.tobytes()).hexdigest()
        if isinstance(thing, property):
            return thing.fget
        if isinstance(thing, cached_property):
            return thing.func
        if hasattr(thing, "__wrapped__"):  # static methods, caches and compiled functions
            return thing.__wrapped__
        if any(thing is each for each in (sys.stdout, sys.stderr)):
            return "stream"
        reduced = thing.__reduce_ex__(4)
        return [list(each) if isinstance(each, Iterator) else each for each in reduced]


def _module_facts(name: str) -> tuple[Any, ...]:
    file = getattr(sys.modules.get(name), "__file__", None)
    package = sys.modules.get(name.partition(".")[0])
    return name, str(getattr(package, "__version__", "")), file and content_digest(Path(file))


def _class_parts(kind: type) -> list[Any]:
    members = [(k, v) for k, v in vars(kind).items() if not k.startswith(_BOOKKEEPING)]
    wanted = [(k, v) for k, v in members if not k.startswith("__") or callable(v)]
    return [kind.__qualname__, kind.__bases__, wanted]


def _function_parts(function: FunctionType) -> list[Any]:
    names, codes = set[str](), [function.__code__]
    for code in codes:
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    used = [(name, function.__globals__[name]) for name in sorted(names & {*function.__globals__})]
    closed = [cell.cell_contents for cell in function.__closure__ or ()]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, used, closed]
