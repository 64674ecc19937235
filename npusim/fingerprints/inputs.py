"""The files that a study names and those that they bring: their digests, and their copies."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from glob import escape, iglob
from itertools import islice
from os.path import commonpath, normpath, relpath
from pathlib import Path

from npusim.base import plugin_files
from npusim.base.errors import InputError
from npusim.base.versions import content_digest, digest
from npusim.fingerprints.objects import with_imports
from npusim.networks.readers.onnx.external import external_files

# A larger input is known by its files' sizes and times, and reaches a cluster by a shared disk.
MAX_CARRIED_BYTES = 200_000_000
MAX_CARRIED_FILES = 1_000
_BESIDE_A_CONFIG = (
    *("*.safetensors", "*.index.json", "*config.json", "*.jinja", "tokenizer*", "*tokens*.json"),
    *("vocab*", "merges*", "*.model", "*.spm", "*.tiktoken", "chat_template*", "*templates/*"),
)


@dataclass
class Carried:
    """An input, for a worker that may not share our disk."""

    root: Path
    path: Path
    listed: Sequence[Path]
    files: dict[str, bytes]
    left_bytes: int | None
    """The size of the whole, where it is too large to carry."""

    def unload(self, folder: Path) -> Path:
        if self.left_bytes is not None:
            if Input(self.path, self.listed).size_bytes == self.left_bytes:
                return self.path
            if not self.files:
                cause = "it is past the limit of what is sent, and isn't on the worker's disk"
                raise InputError(cause, self.path)
        for name, content in self.files.items():
            (copy := folder / self.root.name / name).parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        return folder / self.root.name / self.path.relative_to(self.root)


class Input:
    """A file with those that it brings, a folder, or the files of a pattern with `{chip}` in it."""

    def __init__(self, path: Path, listed: Sequence[Path] = ()) -> None:
        """`listed` are the files that it names, such as a data set's pictures."""
        self.path, self._listed = path, [Path(normpath(each)) for each in listed]
        self._root = next((x for x in path.parents if "{chip}" not in str(x)), path)
        members = sorted({*self._members(), *self._listed})
        self._stamps = {file: _stamp(file) for file in members if file.is_file()}
        with suppress(ValueError):  # they are on several drives
            self._root = Path(commonpath([self._root, *self._listed]))
        self.size_bytes = sum(stamp[0] for stamp in self._stamps.values())
        self._is_small = (
            self.size_bytes <= MAX_CARRIED_BYTES and len(self._stamps) <= MAX_CARRIED_FILES
        )

    def _members(self) -> set[Path]:
        path, name = self.path, escape(str(self.path.relative_to(self._root)))
        if path in plugin_files.loaded:
            return {*with_imports([path]), *plugin_files.loaded[path]}
        patterns = [name.replace("{chip}", "*"), f"{name}/**"]
        has_weights = path.suffix.lower() == ".json" and any(path.parent.glob("*.safetensors"))
        if has_weights or path.name == "config.json":
            patterns += _BESIDE_A_CONFIG
        if "-ubyte" in path.name:  # an IDX file's labels lie beside it
            patterns.append("*-ubyte*")
        # Unlike pathlib's, this `**` follows links to folders and leaves out hidden files.
        names = (x for each in patterns for x in iglob(each, root_dir=self._root, recursive=True))  # noqa: PTH207
        return {*(self._root / each for each in names), *external_files(path)}

    @cached_property
    def digest(self) -> str:
        """Names count, since they label streams; the folder doesn't, so a project can move."""
        facts: list[object] = [self.path.parent.name] if self.path.name == "config.json" else []
        for file, stamp in self._stamps.items():
            facts += [relpath(file, self._root), content_digest(file) if self._is_small else stamp]
        return digest([self.path.name, facts])

    def carried(self) -> Carried:
        files = [each for each in self._stamps if each.is_relative_to(self._root)]
        if not self._is_small:  # an ONNX graph can mostly be timed without its weights
            is_light = _stamp(self.path)[0] <= MAX_CARRIED_BYTES
            files = [self.path] if is_light and external_files(self.path) else []
        contents = {each.relative_to(self._root).as_posix(): each.read_bytes() for each in files}
        self.refuse_if_changed()
        left_bytes = None if self._is_small else self.size_bytes
        return Carried(self._root, self.path, self._listed, contents, left_bytes)

    def refuse_if_changed(self) -> None:
        for file, stamp in islice(self._stamps.items(), MAX_CARRIED_FILES):
            if _stamp(file) != stamp:
                raise InputError("this file changed while it was in use; run again", file)


def _stamp(file: Path) -> tuple[int, ...]:
    try:
        status = file.stat()
    except OSError:
        return (0,)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
