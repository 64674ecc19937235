"""Names each point, and each piece of work that points share, by all that can affect it."""

from collections.abc import Mapping
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from npusim import plugin_files, registry
from npusim.errors import InputError
from npusim.explore.execution.fingerprints import PLAIN, is_ours, object_digest
from npusim.explore.execution.inputs import Input, data_path
from npusim.networks.readers.hub.config import find_config, is_hub_name
from npusim.serving.service import Service
from npusim.spec import Spec
from npusim.study.schema import Stream, Study
from npusim.versions import digest, simulator_digest

# The keys of the NPU that a protection which `ignores_timing` doesn't read. Any other may read any
# key: ABFT's blocks, for one, follow the buffer.
_TIMING_ONLY = {"name", "sources", "clock", "vector", "buffer", "dram", "launch", "energy", "area"}
_TIMING_ONLY |= {"flash", "call", "silicon"}
_SERVICE_ONLY = {*Service.model_fields, "name"}


class Names(NamedTuple):
    point: str
    models: tuple[str, ...]
    """For each stream: its model, with the data and clean passes that are kept on it."""
    campaigns: tuple[str | None, ...]
    """For each stream that has an `accuracy`."""
    revisions: tuple[str | None, ...]
    """For each stream whose model is on the hub."""
    has_users_code: bool


class Identities:
    """Lives for one sweep, in which each file and object is looked into once."""

    def __init__(self) -> None:
        self._inputs: dict[Path, Input] = {}
        self._objects: dict[int, tuple[str, Any]] = {}
        self._revision = cache(hub_revision)
        readers = (registry.find("readers", kind) for kind in registry.kinds("readers"))
        self.readers = [each for each in readers if not is_ours(each)]
        """The user's own, which may claim a model without being named."""
        self._simulator = simulator_digest(), self._facts([*self.readers, *plugin_files.loaded])

    def input(self, path: Path) -> Input:
        if path not in self._inputs:
            self._inputs[path] = Input(path)
        return self._inputs[path]

    def refuse_changed_inputs(self) -> None:
        for each in self._inputs.values():
            each.refuse_if_changed()

    def names(self, study: Study) -> Names:
        whole = self._facts(study)
        streams = list(zip(study.streams, whole["streams"], strict=True))
        return Names(
            digest([self._simulator, whole]),
            tuple(digest(_model_facts(whole, stream, facts)) for stream, facts in streams),
            tuple(_campaign_name(whole, stream, at) for at, stream in enumerate(study.streams)),
            tuple(facts["revision"] for _, facts in streams),
            bool(self._objects or plugin_files.loaded),
        )

    def _facts(self, value: Any) -> Any:
        """Plain data whose `repr` differs wherever a result might."""
        if type(value) in PLAIN:
            return value
        if isinstance(value, Spec):
            return self._spec_facts(value)
        if isinstance(value, tuple | list):
            return [self._facts(each) for each in value]
        if type(value) is dict:
            return [(self._facts(key), self._facts(inner)) for key, inner in value.items()]
        if isinstance(value, Path):
            return self.input(value).digest
        if id(value) not in self._objects:
            self._objects[id(value)] = object_digest(value), value
        return self._objects[id(value)][0]

    def _spec_facts(self, spec: Spec) -> dict[str, Any]:
        kind, held = type(spec), spec.__dict__
        facts = {
            name: held[name] if type(held[name]) in PLAIN else self._facts(held[name])
            for name in kind.__pydantic_fields__
        }
        if spec.__pydantic_private__:
            facts["private"] = self._facts(spec.__pydantic_private__)
        if not is_ours(kind):
            facts["class"] = self._facts(kind)
            facts["set"] = self._facts(
                {k: held[k] for k in held if k not in facts and not _is_cached(kind, k)}
            )
        if isinstance(spec, Stream):
            facts["formats"] = spec.formats and spec.formats.model_dump(exclude_unset=True)
            facts["revision"] = isinstance(spec.model, str) and self._revision(spec.model)
        elif path := data_path(spec):
            facts["data"] = self.input(path).digest
        return facts


def hub_revision(source: Any) -> str | None:
    """The hub's cache keeps each revision of a model in a folder named after it."""
    with suppress(InputError):  # a user's reader may know the name
        if is_hub_name(source) and (config := find_config(source)):
            return config.file.parent.name
    return None


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(getattr(kind, name, None), cached_property)


def _model_facts(study: Mapping[str, Any], stream: Stream, facts: Mapping[str, Any]) -> list[Any]:
    own = [facts[key] for key in ("model", "reader", "seq", "new_tokens", "accuracy")]
    if stream.accuracy:  # a model keeps one set of clean passes at a time, and these decide it
        searches = any(each.needs_samples for each in stream.protections)
        own += [study["npu"]["formats"], facts["formats"], searches]
    return own


def _campaign_name(study: Mapping[str, Any], stream: Stream, index: int) -> str | None:
    """A campaign sees its model, its protections and its part of the die; trials also see time."""
    if stream.accuracy is None:
        return None
    npu, facts = study["npu"], study["streams"][index]
    own: list[Any] = [{key: value for key, value in facts.items() if key not in _SERVICE_ONLY}]
    units = [each["units"] for each in study["streams"]]
    if any(each is not None for each in units):
        own += [units, index]
    # What a memory holds, and so what its faults meet, follows from its size and its ECC.
    if stream.accuracy.trials or any(each["site"] != "pe" for each in npu["faults"]):
        own.append(facts)
    elif all(each.ignores_timing for each in stream.protections):
        own += [npu[part] and npu[part]["model"] for part in ("vector", "buffer", "dram", "flash")]
        npu = {key: value for key, value in npu.items() if key not in _TIMING_ONLY}
    own += [study["system"]["npus"]] if study["chips"] else []  # it numbers each draw's dies
    return digest([own, npu, study["seed"], study["chips"]])
