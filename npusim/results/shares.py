"""How the parts spent their time, as shares of the run. Over several chips, the mean chip's."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from npusim.base.units import PS_PER_S
from npusim.compiler.placement import operand_formats
from npusim.engine.idle import BUSY, NO_WORK, cause_names
from npusim.hardware.npu import Npu
from npusim.hardware.partitions import partition_label
from npusim.results.run import Chip

_CAUSES = ("no work", "scheduler", "other engine", "fetch", "spill", "buffer full")


def time_shares(chips: Sequence[Chip], idle_npus: int = 0) -> dict[str, Any]:
    """Each part's busy share, and its idle share by cause. Partitions count by their peaks."""
    return _mean([(each, np.array(each.history.shares), 1.0) for each in chips], idle_npus)


def partition_figures(chips: Sequence[Chip], streams: Sequence[str]) -> dict[str, Any]:
    """Each as if it were the chip. A core that has no stream is one too."""
    if not any(each.npu.cores or each.history.shares != [1] for each in chips):
        return {}
    views: dict[str, dict[int, tuple[Chip, np.ndarray, float]]] = defaultdict(dict)
    tenants: dict[str, dict[str, None]] = defaultdict(dict)
    npus: dict[str, Npu] = {}
    for number, chip in enumerate(chips):
        for npu, at, stream in _places(chip):
            if label := partition_label(npu):
                is_own = np.arange(len(chip.history.shares)) == at
                views[label][number], npus[label] = (chip, is_own, npu.chip_share), npu
                tenants[label] |= {} if stream is None else {streams[stream]: None}
    cores = list(dict.fromkeys(x for each in chips for x in each.npu.cores or ()))
    partitions = [
        {"units": x, "tenants": ", ".join(tenants[x]), **_of_partition(npus[x], views[x].values())}
        for x in sorted(views, key=lambda label: [*cores, None].index(npus[label].core_name))
    ]
    return {"partitions": partitions} if cores or len(partitions) > 1 else {}


def _places(chip: Chip) -> Iterator[tuple[Npu, int | None, int | None]]:
    """Each resident's NPU, partition and stream; and then each core that has none."""
    for at, resident in zip(chip.partitions, chip.residents, strict=True):
        yield resident.workload.npu, at, resident.stream
    in_use = {each.core_name for each in chip.cores}
    yield from ((x, None, None) for x in chip.npu.every_core if x.core_name not in in_use)


def _of_partition(npu: Npu, views: Iterable[tuple[Chip, np.ndarray, float]]) -> dict[str, Any]:
    figures = _mean(list(views))
    if not npu.core_name:
        return figures
    if not npu.buffer.bandwidth and figures["idle"].pop("buffer", None):  # other cores have ports
        del figures["buffer_busy"]
    return {"core": npu.core_name, "clock_hz": npu.clock, **figures}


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
            by_cause = weights @ spent[:, at]
            if not part.is_common:
                by_cause[NO_WORK] += unused
            elif weights.any():
                by_cause = weights / weights.sum() @ spent[:, at]
            else:  # an unused core sees only the others' work
                by_cause[[BUSY, NO_WORK]] = spent[0, at, BUSY], 1 - spent[0, at, BUSY]
            busy[f"{part.name}_busy"] += share * float(by_cause[BUSY])
            if part.name != "dram" or chip.npu.has_dram:
                causes = idle.setdefault(part.name, dict.fromkeys(_CAUSES, 0.0))
                having[part.name] += chip.count
                for cause, name in names.items():
                    causes[name] = causes.get(name, 0.0) + share * float(by_cause[cause])
        own, totals = weights[chip.partitions], chip.totals[: len(chip.residents)]
        work["array_loading"] += share * float(own @ totals["loading_ps"].sum(axis=1)) / span_ps
        on_chip_ps = np.multiply(peak_mac_ps(chip), [x.chip_share for x in chip.cores[: len(own)]])
        work["mac_utilization"] += share * float((own > 0) @ on_chip_ps) / size / span_ps
    for name, causes in idle.items():
        causes["no work"] += 1 - having[name] / npus
    return {**busy, **work, "idle": idle}


def peak_mac_ps(chip: Chip) -> list[float]:
    """How long each stream's MACs would take its whole core, at the peak rate for its formats."""
    times_ps, all_macs = [], chip.totals["macs"].sum(axis=1).tolist()
    for own, core, macs in zip(chip.residents, chip.cores, all_macs, strict=False):
        array, formats, model = core.array, own.workload.npu.formats, own.workload.model
        held = {formats.weights, formats.activations, formats.kv_or_default}
        pairs = {(formats.activations, each) for each in held}
        if model.formats:  # some of a checkpoint's layers may be narrower than the stream
            layers = model.network(model.passes(1)[0]).layers
            pairs |= {operand_formats(each, formats) for each in layers if each.formats}
        rate = array.pes * max(array.macs_per_cycle(*each) for each in pairs)
        times_ps.append(macs / rate * PS_PER_S / core.clock)
    return times_ps
