"""The one hash of settings, the files that they name, and the code that runs them."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from npusim import registry
from npusim.base import plugin_files
from npusim.base.spec import Spec
from npusim.base.versions import digest, simulator_digest
from npusim.fingerprints.inputs import Input
from npusim.fingerprints.objects import PLAIN, is_ours, object_digest
from npusim.hardware.cores import Cores


class Fingerprints:
    """Lives for one sweep or campaign, in which each file and object is looked into once."""

    def __init__(self) -> None:
        self._inputs: dict[Path, Input] = {}
        self._objects: dict[int, tuple[str, Any]] = {}
        readers = (registry.find("readers", kind) for kind in registry.kinds("readers"))
        self.readers = [each for each in readers if not is_ours(each)]
        """The user's own, which may claim a model without being named."""
        self._simulator = simulator_digest(), self.facts([*self.readers, *plugin_files.loaded])

    def name(self, facts: object) -> str:
        """For work that these `facts` decide, on this simulator with its plug-ins."""
        return digest([self._simulator, facts])

    def input(self, path: Path, listed: Callable[[Path], Sequence[Path]] = lambda _: ()) -> Input:
        if path not in self._inputs:
            self._inputs[path] = Input(path, listed(path))
        return self._inputs[path]

    def refuse_changed_inputs(self) -> None:
        for each in self._inputs.values():
            each.refuse_if_changed()

    def facts(self, value: Any) -> Any:
        """Plain data whose `repr` differs wherever a result might."""
        if type(value) in PLAIN:
            return value
        if isinstance(value, Spec):
            return self._spec_facts(value)
        if isinstance(value, tuple | list):
            return [self.facts(each) for each in value]
        if type(value) in (dict, Cores):
            return [(self.facts(key), self.facts(inner)) for key, inner in value.items()]
        if isinstance(value, Path):
            return self.input(value).digest
        if id(value) not in self._objects:
            self._objects[id(value)] = object_digest(value), value
        return self._objects[id(value)][0]

    def _spec_facts(self, spec: Spec) -> dict[str, Any]:
        kind, held = type(spec), spec.__dict__
        facts = {
            name: held[name] if type(held[name]) in PLAIN else self.facts(held[name])
            for name in kind.__pydantic_fields__
        }
        if spec.__pydantic_private__:
            facts["private"] = self.facts(spec.__pydantic_private__)
        if not is_ours(kind):
            facts["class"] = self.facts(kind)
            facts["set"] = self.facts(
                {k: held[k] for k in held if k not in facts and not _is_cached(kind, k)}
            )
        return facts


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), cached_property)
