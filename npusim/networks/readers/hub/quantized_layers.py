"""Gives each layer of a model the formats that its checkpoint has for that layer's modules."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from dataclasses import replace

from npusim.hardware.formats import Formats, LayerFormats
from npusim.networks.language.latent import Latent
from npusim.networks.language.quantization import WIDE, Quantization
from npusim.networks.language.shape import Shape
from npusim.networks.language.template import Entry, Template, is_quantizable
from npusim.networks.layer import Layer, Network, Repeat
from npusim.networks.model import Group, Model, OnePassModel
from npusim.networks.readers.hub.quantization.checkpoint import Checkpoint, Module
from npusim.networks.readers.hub.quantization.module_names import described_modules


def quantized(shape: Shape, checkpoint: Checkpoint) -> Shape:
    """Blocks of one kind become several kinds, where their formats differ."""
    whole, net = shape.template(), Template()
    net.critical_roles = whole.critical_roles
    roles, places = {work.role for work, _ in whole.counted(Layer)}, dict[int, int]()

    def formats_of(entry: Entry, block: int = 0) -> LayerFormats | None:
        work = entry.work
        if not (is_quantizable(work) if isinstance(work, Layer) else isinstance(work, Latent)):
            return None
        if isinstance(work, Layer) and work.role == "head" and work.parameters < work.n * work.k:
            return WIDE  # it is the embedding
        modules = entry.modules if shape.traced else described_modules(shape.family, entry, roles)
        numbered = [[name.replace("{block}", str(block)) for name in each] for each in modules]
        experts = work.routing.experts if isinstance(work, Layer) and work.routing else 1
        return checkpoint.formats_of(numbered, experts)

    def keep(start: int, formats: Sequence[LayerFormats | None], label: str = "") -> None:
        for at, own in enumerate(formats, start):
            entry = _labelled(whole.entries[at], whole.entries[start].prefix, label)
            places[at] = len(net.entries)
            inputs = tuple(places[each] for each in entry.inputs)
            net.entries.append(entry._replace(inputs=inputs, formats=own))

    done = 0
    for (start, stop, _), numbers in zip(whole.repeats, whole.block_numbers, strict=True):
        keep(done, [formats_of(each) for each in whole.entries[done:start]])
        entries = whole.entries[start:stop]
        for place, (formats, alike) in enumerate(_kinds(entries, numbers, formats_of)):
            first, fed_by = len(net.entries), max(entries[0].inputs, default=start - 1)
            if place:  # it reads the result of the blocks before it
                places[fed_by] = first - 1
            keep(start, formats, f"from{alike[0]}." if place else "")
            net.repeats.append(Repeat(first, len(net.entries), len(alike)))
            net.block_numbers.append(alike)
        done = stop
    keep(done, [formats_of(each) for each in whole.entries[done:]])
    counted = zip(net.entries, net.counts, strict=True)
    sizes = [
        (x.formats, count * x.work.parameters if isinstance(x.work, Layer) else 0)
        for x, count in counted
        if x.formats
    ]
    quantization = checkpoint.quantization(sizes)
    return replace(
        shape, traced=net, quantization=quantization, kv_format=quantization.kv or "bf16"
    )


def _kinds(
    entries: Sequence[Entry],
    numbers: Sequence[int],
    formats_of: Callable[[Entry, int], LayerFormats | None],
) -> Iterator[tuple[tuple[LayerFormats | None, ...], list[int]]]:
    kinds: dict[tuple[LayerFormats | None, ...], list[int]] = {}
    for number in numbers:
        kinds.setdefault(tuple(formats_of(each, number) for each in entries), []).append(number)
    return iter(kinds.items())


def _labelled(entry: Entry, prefix: str, label: str) -> Entry:
    if not label:
        return entry
    work = entry.work
    if isinstance(work, Layer):
        work = work._replace(name=prefix + label + work.name.removeprefix(prefix))
    return entry._replace(work=work, prefix=prefix + label + entry.prefix.removeprefix(prefix))


class QuantizedPass(OnePassModel):
    """A model of one pass, whose layers are named after their modules."""

    def __init__(self, plain: Model, checkpoint: Checkpoint, root: str) -> None:
        """The checkpoint may have all of its modules under `root`."""
        layers = [each for each in plain.network(Group(1)).layers if is_quantizable(each)]
        self._plain = plain
        self._own = {_path(each): checkpoint.formats_of([_module(each, root)]) for each in layers}
        sizes = ((self._own[_path(each)], each.parameters) for each in layers)
        self._quantization: Quantization = checkpoint.quantization(sizes)
        self._use(None)

    def in_stream(self, formats: Formats, given: Formats | None) -> Model:
        own = copy(self)
        own._use(given)
        return own

    def _use(self, given: Formats | None) -> None:
        def build(batch: int) -> Network:
            network, of = self._plain.network(Group(batch)), self._quantization.of
            layers = (
                x._replace(formats=of(self._own.get(_path(x), WIDE), given)) for x in network.layers
            )
            return replace(network, layers=tuple(layers))

        super().__init__(self._plain.name, build, self._quantization.formats)


def _path(layer: Layer) -> str:
    return layer.name.partition("#")[0] if is_quantizable(layer) else ""


def _module(layer: Layer, root: str) -> Module:
    return [_path(layer), f"{root}.{_path(layer)}"]
