"""Finds components, schedulers, protections and readers by their `kind`.

Another package adds one through the entry-point group `npusim.<family>`, such as
`npusim.schedulers`; a script adds one with `@npusim.register`.
"""

from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from pkgutil import resolve_name
from typing import Any, ClassVar, Self, TypeVar

from pydantic import ConfigDict

from npusim.base.errors import InputError, unknown_name
from npusim.base.spec import Spec, validate

_BUILT_IN = {
    "components": {"banked": "npusim.hardware.banked:Banked"},
    "schedulers": {
        "fair": "npusim.schedulers.fair:Fair",
        "double-buffer": "npusim.schedulers.double_buffer:DoubleBuffer",
        "ai-mt": "npusim.schedulers.ai_mt:AiMt",
        "layerweaver": "npusim.schedulers.layerweaver:Layerweaver",
        "fifo": "npusim.schedulers.fifo:Fifo",
        "edf": "npusim.schedulers.edf:Edf",
        "prema": "npusim.schedulers.prema:Prema",
        "lookahead": "npusim.schedulers.lookahead:Lookahead",
    },
    "protections": {
        "faws": "npusim.protections.faws.work:Faws",
        "retire": "npusim.protections.retire.work:Retire",
        "tmr": "npusim.protections.tmr.work:Tmr",
        "dmr": "npusim.protections.dmr.work:Dmr",
        "abft": "npusim.protections.abft.work:Abft",
        "ranger": "npusim.protections.ranger.work:Ranger",
        "ft2": "npusim.protections.ft2.work:Ft2",
        "ft2-plus": "npusim.protections.ft2_plus.work:Ft2Plus",
    },
    # In the order that they are asked whether a model is theirs.
    "readers": {
        "built-in": "npusim.networks.zoo.built_in:BuiltInReader",
        "trace": "npusim.networks.readers.csv.reader:TraceReader",
        "onnx": "npusim.networks.readers.onnx.reader:OnnxReader",
        "tflite": "npusim.networks.readers.tflite.reader:TfliteReader",
        "trainable": "npusim.networks.zoo.trainable:TrainableReader",
        "language-model": "npusim.networks.readers.hub.reader:LanguageModelReader",
        "torch": "npusim.networks.readers.torch.reader:TorchReader",
    },
}
_registered: dict[str, dict[str, type["Plugin"]]] = {family: {} for family in _BUILT_IN}
_imported = cache(resolve_name)


class Plugin(Spec):
    """Settings and behaviour that a study picks by name. A subclass gives `kind` a default."""

    family: ClassVar[str]
    kind: str


class StatefulPlugin(Plugin):
    """One that may set attributes as it works. Each run works on a copy, so runs stay alike."""

    model_config = ConfigDict(frozen=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            object.__setattr__(self, name, value)

    def __hash__(self) -> int:
        return hash(self.kind)

    def for_one_run(self) -> Self:
        return self.model_copy(deep=True)


PluginT = TypeVar("PluginT", bound=type[Plugin])


def register(plugin: PluginT) -> PluginT:
    """Class decorator: lets studies in this process name a component, scheduler or protection."""
    kind = plugin.__pydantic_fields__["kind"].default
    if not isinstance(kind, str) or kind in _BUILT_IN[plugin.family]:
        raise InputError(f"{plugin.__name__} needs a name of its own, as in kind: str = 'mine'")
    _registered[plugin.family][kind] = plugin
    return plugin


@cache
def _installed(family: str) -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=f"npusim.{family}")}


def kinds(family: str) -> list[str]:
    return list({**_BUILT_IN[family], **_installed(family), **_registered[family]})


def find(family: str, kind: str) -> Any:
    """The class of this kind. Only its own module is imported."""
    if kind in _registered[family]:
        return _registered[family][kind]
    home = _BUILT_IN[family].get(kind) or _installed(family).get(kind)
    if home is None:
        raise InputError(unknown_name(family.removesuffix("s"), kind, kinds(family)))
    return _imported(home)


def build(family: str, given: Any) -> Any:
    """A plug-in from its name, from `{kind: NAME, ...options}`, or as it is."""
    if isinstance(given, Plugin):
        return given
    options = {"kind": given} if isinstance(given, str) else given
    if not isinstance(options, Mapping) or not isinstance(options.get("kind"), str):
        raise InputError(f"expected a name or {{kind: NAME}}, from {', '.join(kinds(family))}")
    return validate(find(family, options["kind"]), options)
