"""How the parts spent their time, as shares of the run. Over several chips, the mean chip's."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from npusim.compiler.placement import operand_formats
from npusim.engine.idle import BUSY, NO_WORK, cause_names
from npusim.hardware.partitions import listed
from npusim.results.run import Chip
from npusim.units import PS_PER_S

_CAUSES = ("no work", "scheduler", "other engine", "fetch", "spill", "buffer full")


def time_shares(chips: Sequence[Chip], idle_npus: int = 0) -> dict[str, Any]:
    """Each part's busy share, and its idle share by cause. Partitions count by size."""
    return _mean([(each, np.array(each.history.shares), 1.0) for each in chips], idle_npus)


def partition_figures(chips: Sequence[Chip], streams: Sequence[str]) -> dict[str, Any]:
    """Each as if it were the chip."""
    views: dict[str, list[tuple[Chip, np.ndarray, float]]] = defaultdict(list)
    tenants: dict[str, dict[str, None]] = defaultdict(dict)
    for chip in chips:
        shares, places = chip.history.shares, {}
        for at, resident in zip(chip.partitions, chip.residents, strict=True):
            if units := resident.workload.npu.own_units:
                places[listed(units)] = at
                tenants[listed(units)][streams[resident.stream]] = None
        for name, at in places.items():
            views[name].append((chip, np.arange(len(shares)) == at, shares[at]))
    partitions = [
        {"units": units, "tenants": ", ".join(tenants[units]), **_mean(own)}
        for units, own in views.items()
    ]
    return {"partitions": partitions} if len(partitions) > 1 else {}


def _mean(views: Sequence[tuple[Chip, np.ndarray, float]], idle_npus: int = 0) -> dict[str, Any]:
    """Each view is a chip, the weights of its partitions, and the share of it that they are."""
    npus = idle_npus + sum(chip.count for chip, _, _ in views)
    busy, work = defaultdict[str, float](float), defaultdict[str, float](float)
    idle, having = dict[str, dict[str, float]](), Counter[str]()
    for chip, weights, size in views:
        span_ps, names, share = (
            max(1, chip.history.makespan_ps),
            cause_names(chip.parts),
            chip.count / npus,
        )
        spent, unused = chip.ledger.spent_ps / span_ps, max(0.0, 1 - weights.sum())
        for at, part in enumerate(chip.parts):
            by_cause = (weights / weights.sum() if part.is_common else weights) @ spent[:, at]
            by_cause[NO_WORK] += 0 if part.is_common else unused
            busy[f"{part.name}_busy"] += share * float(by_cause[BUSY])
            if part.name != "dram" or chip.npu.has_dram:
                causes = idle.setdefault(part.name, dict.fromkeys(_CAUSES, 0.0))
                having[part.name] += chip.count
                for cause, name in names.items():
                    causes[name] = causes.get(name, 0.0) + share * float(by_cause[cause])
        own, totals = weights[chip.partitions], chip.totals[: len(chip.residents)]
        work["array_loading"] += share * float(own @ totals["loading_ps"].sum(axis=1)) / span_ps
        work["mac_utilization"] += share * float((own > 0) @ _peak_mac_ps(chip)) / size / span_ps
    for name, causes in idle.items():
        causes["no work"] += 1 - having[name] / npus
    return {**busy, **work, "idle": idle}


def _peak_mac_ps(chip: Chip) -> list[float]:
    """How long each stream's MACs would take the whole chip, at the peak rate for its formats."""
    array, times_ps = chip.npu.array, []
    for own, macs in zip(chip.residents, chip.totals["macs"].sum(axis=1).tolist(), strict=False):
        formats, model = own.workload.npu.formats, own.workload.model
        held = {formats.weights, formats.activations, formats.kv_or_default}
        pairs = {(formats.activations, each) for each in held}
        if model.formats:  # some of a checkpoint's layers may be narrower than the stream
            layers = model.network(model.passes(1)[0]).layers
            pairs |= {operand_formats(each, formats) for each in layers if each.formats}
        rate = array.pes * max(array.macs_per_cycle(*each) for each in pairs)
        times_ps.append(macs / rate * PS_PER_S / chip.npu.clock)
    return times_ps
