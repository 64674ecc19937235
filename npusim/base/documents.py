"""YAML and JSON files, read as plain data. YAML remembers its lines."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from functools import lru_cache
from io import StringIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events

from npusim.base.errors import InputError, Key
from npusim.base.spec import paths_relative_to
from npusim.base.storage import read_text

MAX_BYTES = 256_000
MAX_NESTING = 32
MAX_VALUES = 50_000

_HALF_A_PAIR = re.compile("[\ud800-\udfff]")


@dataclass
class Document:
    """Settings, with the file and lines that they came from, if any."""

    data: Any
    path: Path | None = None
    lines: dict[Key, int] = field(default_factory=dict)
    overridden: tuple[Key, ...] = ()
    """Keys whose values were set afterwards, and so are on no line of the file."""

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Inside, paths start from this file's folder, and errors get its name and line."""
        try:
            with paths_relative_to(self.path.parent if self.path else Path()):
                yield
        except InputError as error:
            pairs = (zip(key, error.key, strict=False) for key in self.overridden)
            is_set = error.key and any(all(a == b or a == "*" for a, b in pair) for pair in pairs)
            if error.file is None and self.path is not None and not is_set:
                error.file, error.line = self.path, self._line_of(error.key)
            raise

    def _line_of(self, key: Key) -> int | None:
        prefixes = (key[:length] for length in range(len(key), 0, -1))
        return next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), None)


def read_document(path: Path) -> Document:
    return deepcopy(parse_document(read_text(path, MAX_BYTES), path))


@lru_cache(maxsize=64)  # a sweep names the same NPU file at every point
def parse_document(text: str, path: Path | None = None) -> Document:
    try:
        lines = _survey(text, path)
        return Document(YAML(typ="safe", pure=True).load(text), path, lines)
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, OverflowError) as error:
        # ruamel lets all of these out, for values such as `!!bool x`.
        mark = getattr(error, "problem_mark", None)
        cause = str(getattr(error, "problem", None) or error).split(" with value")[0]
        if "\xa0" in text:
            cause += "; the file has no-break spaces, which YAML doesn't take for spaces"
        raise InputError(f"bad YAML: {cause}", path, mark.line + 1 if mark else None) from None


@dataclass
class _Collection:
    key: Key
    is_mapping: bool
    anchor: str | None
    values_before: int
    children: int = 0
    last_name: str = ""


def _survey(text: str, path: Path | None) -> dict[Key, int]:
    """Each key's line. Refuses deep nesting and exploding aliases before anything is built."""
    lines: dict[Key, int] = {}
    stack: list[_Collection] = []
    anchor_sizes: dict[str | None, int] = {}
    values = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        line = event.start_mark.line + 1
        if isinstance(event, events.CollectionEndEvent):
            closed = stack.pop()
            anchor_sizes[closed.anchor] = values - closed.values_before + 1
        elif isinstance(event, events.NodeEvent):
            key = _key_of(event, stack[-1]) if stack else ()
            lines.setdefault(key, line)
            if _HALF_A_PAIR.search(getattr(event, "value", "")):
                raise InputError("this escape is only half of a character", path, line)
            is_alias = isinstance(event, events.AliasEvent)
            values += anchor_sizes.get(event.anchor, 1) if is_alias else 1
            if isinstance(event, events.CollectionStartEvent):
                is_mapping = isinstance(event, events.MappingStartEvent)
                stack.append(_Collection(key, is_mapping, event.anchor, values))
                anchor_sizes[event.anchor] = MAX_VALUES  # while open, an alias to it is endless
        if len(stack) > MAX_NESTING:
            raise InputError(f"nesting is past the limit of {MAX_NESTING} levels", path, line)
        if values > MAX_VALUES:
            raise InputError(
                f"with aliases expanded, it is past the limit of {MAX_VALUES:,} values", path, line
            )
    return lines


def _key_of(event: events.NodeEvent, parent: _Collection) -> Key:
    position, parent.children = parent.children, parent.children + 1
    if not parent.is_mapping:
        return (*parent.key, position)
    if position % 2 == 0:
        parent.last_name = getattr(event, "value", "")
    return (*parent.key, parent.last_name)


@contextmanager
def json_errors(path: Path, line: int | None = None) -> Iterator[None]:
    """Blames the file for whatever `json` raises inside. `line` is where the value starts."""
    try:
        yield
    except json.JSONDecodeError as error:
        raise InputError(f"bad JSON: {error.msg}", path, error.lineno) from None
    except RecursionError:
        raise InputError("bad JSON: nesting is past the limit", path, line) from None
    except ValueError:
        raise InputError("bad JSON: a number's digits are past the limit", path, line) from None


def json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each with its line, whether the file has one, or one on every line."""
    decoder, start, line = json.JSONDecoder(), re.compile(r"\S"), 1
    position = counted = 0
    while found := start.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        with json_errors(path, line):
            value, position = decoder.raw_decode(text, found.start())
        yield line, value


def to_yaml(data: Any) -> str:
    writer, text = YAML(typ="safe", pure=True), StringIO()
    writer.default_flow_style = False
    writer.representer.sort_base_mapping_type_on_output = False
    writer.dump(data, text)
    return text.getvalue()


def merged(base: Any, changes: Any) -> Any:
    """`changes` laid over `base`, key by key at every depth."""
    if not (isinstance(base, Mapping) and isinstance(changes, Mapping)):
        return changes
    return {**base, **{key: merged(base.get(key), value) for key, value in changes.items()}}
