"""Refuses a profile of a memory or the vector engine that doesn't suit the streams."""

from collections.abc import Mapping, Sequence

from npusim.base.errors import InputError, under_key, unknown_name
from npusim.compiler.protection import is_chosen
from npusim.compiler.stored import Storage
from npusim.compiler.stored_tensor import StoredTensor
from npusim.hardware.fault_sites import BitSite, read_cells
from npusim.hardware.faults import FaultProfile, bit_numbers
from npusim.hardware.npu import Npu
from npusim.networks.layer import Layer

_Found = Sequence[tuple[Layer, int, StoredTensor]]


def check_sites(npu: Npu, storages: Sequence[Storage]) -> None:
    for number, profile in enumerate(npu.faults):
        if profile.site != "pe":
            with under_key("faults", number):
                own = [x for x in storages if profile.core in (None, x.target.npu.core_name)]
                if own:  # or else no stream is on its core
                    _check(profile, [each for storage in own for each in storage.every()])
                for core in npu.every_core if profile.cells else ():
                    if profile.core in (None, core.core_name):
                        _check_cells(profile, core)


def _check(profile: FaultProfile, found: _Found) -> None:
    if profile.site == "vector":
        reached = [each for each in found if each[2].kind == "activations"]
    else:
        reached = [
            (layer, runs, tensor)
            for layer, runs, tensor in found
            if tensor.kind in profile.tensor_kinds and profile.site in dict(tensor.shares)
            if profile.layers is None or is_chosen(layer, profile.layers)
        ]
    if not reached:
        kinds = " or ".join(profile.tensor_kinds)
        raise InputError(f"no stream has {kinds} in the {profile.site}", key=("tensors",))
    for kind, name in dict.fromkeys((tensor.kind, tensor.format) for *_, tensor in reached):
        try:
            bit_numbers(profile.bits, name)
        except InputError as error:
            raise InputError(f"for the {kind}, {error.cause}", key=error.key) from None
    by_layer: dict[tuple[str, str], list] = {}
    for each in reached if profile.at else ():
        if (each[2].kind == "activations") == (each[2].operand == "streamed") and each[0].on_array:
            for called in {each[0].name, each[0].role}:
                by_layer.setdefault((called, each[2].kind), []).append(each)
    for at, site in enumerate(profile.at or ()):
        with under_key("at", at):
            _check_site(site, profile.site, by_layer)


def _check_site(site: BitSite, memory: str, by_layer: Mapping[tuple[str, str], _Found]) -> None:
    if not (own := by_layer.get((site.layer, site.tensor))):
        names = [name for name, kind in by_layer if name and kind == site.tensor]
        raise InputError(
            unknown_name(f"layer with {site.tensor}", site.layer, names), key=("layer",)
        )
    sizes = {
        "element": max(round(x.elements * dict(x.shares)[memory]) for *_, x in own),
        "bit": max(tensor.width for *_, tensor in own),
        "block": max(runs for _, runs, _ in own),
    }
    for key, size in sizes.items():
        if getattr(site, key) >= size:
            raise InputError(
                f"the {site.tensor} of {site.layer!r} have no {key} {getattr(site, key):,}, "
                f"only 0 to {size - 1:,}",
                key=(key,),
            )


def _check_cells(profile: FaultProfile, npu: Npu) -> None:
    assert profile.cells
    size_bytes = vars(npu.memories[profile.site]).get("capacity")
    if profile.site == "buffer":
        size_bytes = npu.buffer.shared or getattr(npu.buffer, profile.tensor_kinds[0])
    if size_bytes and (last := read_cells(profile.cells).bits[-1] // 8) >= size_bytes:
        cause = f"the address {last:,} is past the {size_bytes:,} bytes of the {profile.site}"
        raise InputError(cause, profile.cells)
