"""Digests of a user's Python objects and their sources, the same in every process."""

import ast
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dis import get_instructions
from functools import cache, cached_property
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any
from uuid import uuid4

import numpy as np

import npusim
from npusim.base.plugin_files import MODULE_PREFIX, is_in_a_library
from npusim.base.versions import digest, files_digest

PLAIN = frozenset({type(None), bool, int, float, str, bytes, complex})
# These are known by their versions, and are too large to read.
_LARGE = ("numpy", "scipy", "torch", "transformers", "onnx", "pymoo", "sklearn")
_KNOWN_OTHERWISE = {*_LARGE, *sys.stdlib_module_names, "npusim", "__main__", ""}
_BOOKKEEPING = ("__pydantic", "_abc", "__signature", "__hash__", "__annotate", "model_config")


def is_ours(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == npusim.__name__


def is_importable(module_name: str) -> bool:
    """By workers: a library or a plug-in file, but no script, notebook or module beside them."""
    if module_name == "__main__" or (module := sys.modules.get(module_name)) is None:
        return False
    file = getattr(module, "__file__", None)
    is_known = module_name.startswith(("npusim.", MODULE_PREFIX)) or module is npusim
    return is_known or not file or is_in_a_library(file)


def with_imports(files: list[Path]) -> list[Path]:
    """These, and the whole of each package that those of them which are a user's own import."""
    files, seen = list(files), set[str]()
    for file in (each for each in files if each.suffix == ".py" and not is_in_a_library(str(each))):
        with suppress(SyntaxError):  # then it can't be running either
            for node in ast.walk(ast.parse(file.read_bytes())):
                names = [x.name for x in node.names] if isinstance(node, ast.Import) else []
                if isinstance(node, ast.ImportFrom) and not node.level:
                    names = [str(node.module)]
                for package in {name.partition(".")[0] for name in names} - seen:
                    seen.add(package)
                    files += _sources(package)
    return files


def _sources(package: str) -> list[Path]:
    """Found without importing it, so that they are the same before and after its first use."""
    is_known = package in _KNOWN_OTHERWISE or package.startswith(MODULE_PREFIX)
    if is_known or (spec := find_spec(package)) is None:
        return []
    if spec.submodule_search_locations is None:
        return [Path(spec.origin)] if spec.origin and spec.has_location else []
    files = (file for each in spec.submodule_search_locations for file in Path(each).rglob("*.*"))
    return [file for file in files if file.suffix in (".py", ".so", ".pyd")]


def object_digest(thing: Any) -> str:
    """Of a user's class or object: its package's sources, and its data.

    A script's or a notebook's code has no source file to itself, so functions count as they are in
    memory, with the globals that they name. What can't be looked into gets a digest that never
    comes again, so it is never taken for old.
    """
    try:
        return digest(_Walk().facts(thing))
    except Exception:  # the user's own objects may raise anything
        return uuid4().hex


class _Walk:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, Any]] = {}
        self._package = cache(lambda name: files_digest(with_imports(_sources(name))))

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
            return thing.__name__, self._package(thing.__name__.partition(".")[0])
        if isinstance(thing, type | FunctionType) and is_importable(thing.__module__):
            return thing.__qualname__, sys.modules[thing.__module__]
        if isinstance(thing, type):
            members = [(k, v) for k, v in vars(thing).items() if not k.startswith(_BOOKKEEPING)]
            wanted = [(k, v) for k, v in members if not k.startswith("__") or callable(v)]
            return thing.__qualname__, thing.__bases__, wanted
        if isinstance(thing, FunctionType):
            return self._function_parts(thing)
        if isinstance(thing, CodeType):
            return thing.co_code, thing.co_consts, thing.co_names
        if isinstance(thing, Mapping):
            return list(thing.items())
        if hasattr(thing, "detach") and hasattr(thing, "untyped_storage"):
            flat = thing.detach().cpu().contiguous().flatten().view(sys.modules["torch"].uint8)
            return str(thing.dtype), tuple(thing.shape), flat.numpy()
        if isinstance(thing, np.ndarray) and not thing.dtype.hasobject:
            return str(thing.dtype), thing.shape, sha256(thing.tobytes()).hexdigest()
        if isinstance(thing, property | cached_property):
            return thing.fget if isinstance(thing, property) else thing.func
        if hasattr(thing, "__wrapped__"):  # static methods, caches and compiled functions
            return thing.__wrapped__
        if any(thing is each for each in (sys.stdout, sys.stderr)):
            return "stream"
        return [list(x) if isinstance(x, Iterator) else x for x in thing.__reduce_ex__(4)]

    def _function_parts(self, function: FunctionType) -> list[Any]:
        codes, scope = [function.__code__], function.__globals__
        for each in codes:
            codes += [inner for inner in each.co_consts if isinstance(inner, CodeType)]
        names = sorted({name for each in codes for name in each.co_names})
        used = [(name, scope[name]) for name in names if name in scope]
        # A script may set a value in one of its own modules, as in `settings.LIMIT = 3`.
        own = [x for _, x in used if isinstance(x, ModuleType) and not is_importable(x.__name__)]
        used += [(name, vars(each)[name]) for each in own for name in names if name in vars(each)]
        steps = (step for each in codes for step in get_instructions(each))
        imported = {x.argval for x in steps if x.opname == "IMPORT_NAME"}
        imported |= {scope.get("__package__") or ""} if imported else set()  # if it is relative
        packages = [self._package(name.partition(".")[0]) for name in sorted(imported)]
        closed = [cell.cell_contents for cell in function.__closure__ or ()]
        return [codes[0], function.__defaults__, function.__kwdefaults__, used, closed, packages]
