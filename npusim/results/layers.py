"""One row for each layer: its cost, and what bounds it."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from npusim.base.progress import progress
from npusim.base.units import PS_PER_S, PS_PER_US
from npusim.compiler.lowering import Lowering
from npusim.compiler.placement import operand_formats
from npusim.compiler.plan import Engine, LayerPlan, Target
from npusim.compiler.program import FETCH, SPILL
from npusim.compiler.workload import Workload
from npusim.engine.standalone import alone_ps, workload_alone
from npusim.hardware.npu import Npu
from npusim.hardware.parts import Part
from npusim.networks.layer import Layer, Network
from npusim.networks.model import Group, OnePassModel


def emptied(npu: Npu) -> Npu:
    """The same chip with no faults, and nothing kept on it."""
    buffer = npu.buffer.model_copy(update={"keep_weights": False})
    # With no DRAM a network may fit only in stripes, which one of its layers alone doesn't have.
    dram = npu.dram if npu.has_dram else npu.dram.model_copy(update={"bandwidth": 1e16})
    return npu.model_copy(update={"buffer": buffer, "faults": (), "dram": dram})


def latency_alone_ps(layer: Layer, npu: Npu) -> int:
    """A request of this one layer, which takes its input from outside, on an `emptied` NPU."""
    network, passes = Network((layer,)), [Group(1)]
    lowering = Lowering(OnePassModel(layer.name, lambda _: network), Target(npu))
    return alone_ps(workload_alone(lowering, passes), passes)


def layer_rows(stages: Sequence[Workload], group: Group) -> list[dict[str, Any]]:
    """Unprotected, and with no weights kept. A repeated block's layers appear for each block.

    `dram_bytes` is a layer's traffic inside the network, and `latency_us` its time by itself.
    """
    rows = {each: _stage_rows(each, group) for each in set(stages)}
    if core := stages[0].npu.core_name:
        rows = {each: [row | {"core": core} for row in own] for each, own in rows.items()}
    if len(stages) == 1:
        return rows[stages[0]]
    return [row | {"stage": at} for at, each in enumerate(stages) for row in rows[each]]


def _stage_rows(workload: Workload, group: Group) -> list[dict[str, Any]]:
    npu = emptied(workload.npu)
    target = Target(npu, attention=workload.lowering.target.attention)
    cold = workload_alone(Lowering(workload.model, target), [group])
    network, plans, *_ = cold.lowering.lower((group,))
    latency_ps = cache(lambda shape: latency_alone_ps(shape, npu))
    rows: list[dict[str, Any]] = []
    traffic = _traffic_bytes(cold, group)
    with progress("Timing layers", len(plans)) as report:
        for plan, *moved in zip(plans, *traffic.values(), strict=True):
            report(len(rows))
            alone = _detached(plan.layer, network)
            rows.append(
                _row(cold.lowering, plan, dict(zip(traffic, moved, strict=True)), latency_ps(alone))
            )
    for start, stop, count in reversed(network.repeats):
        block = rows[start:stop]
        rows[start:stop] = [
            {**row, "name": f"{row['name']}[{turn}]"} for turn in range(count) for row in block
        ]
    return rows


def _traffic_bytes(workload: Workload, group: Group) -> dict[Part, list[int]]:
    """What each layer moves through each off-chip memory."""
    program, network = workload.program(group), workload.model.network(group)
    tasks, traffic = program.tasks, {}
    sizes = tasks["size_bytes"] * np.bincount(program.order, minlength=len(tasks))[:, None]
    for at, part in enumerate(workload.parts):
        if part.fetch_cause:
            moved = (sizes * (tasks["part"] == at))[:, [FETCH, SPILL]].sum(axis=1)
            by_layer = np.add.reduceat(moved, np.flatnonzero(tasks["opens_layer"]))
            by_layer *= part.name != "dram" or workload.npu.has_dram
            traffic[part] = (by_layer // network.counts).tolist()
    return traffic


def _detached(layer: Layer, network: Network) -> Layer:
    sources = (network.layers[index] for index in layer.inputs)
    read = layer.input_elements or sum(each.output_elements for each in sources if not each.on_chip)
    return layer._replace(
        name="",
        role="",
        inputs=(),
        input_elements=0,
        external_elements=layer.external_elements + read,
        weight_elements=layer.weight_elements + layer.reused_elements,
        reused_elements=0,
        reuse_span_elements=0,
    )


def _row(
    lowering: Lowering, plan: LayerPlan, traffic: dict[Part, int], latency_ps: int
) -> dict[str, Any]:
    layer, placement, (step,) = plan.layer, plan.placement, plan.steps
    npu = lowering.target.npu
    is_computed = placement is not None and not layer.given_ps
    cycles = (
        round(placement.cycles * (1 - layer.masked_share))
        if placement and is_computed
        else round(step.duration_ps * npu.clock / PS_PER_S)
    )
    moving_ps = {part.name: size * part.ps_per_byte for part, size in traffic.items()}
    engine = "link" if layer.collective else Engine(step.engine).name.lower()
    if placement and is_computed and placement.loading_share:
        engine = "array load"
    times_ps = {engine: float(step.duration_ps), **moving_ps}
    gathered = layer._replace(kv_read_elements=0)
    row = {
        "name": layer.name,
        "kind": layer.kind,
        "m": layer.m,
        "n": layer.n,
        "k": layer.k,
        "groups": layer.groups,
        "macs": layer.macs,
        "parameters": layer.parameters,
        "weight_bytes": lowering.weight_bytes(layer) + lowering.transient_bytes(gathered),
        "compute_cycles": cycles,
        "compute_us": step.duration_ps / PS_PER_US,
        **{f"{part.name}_bytes": size for part, size in traffic.items()},
        **{f"{name}_us": time_ps / PS_PER_US for name, time_ps in moving_ps.items()},
        "latency_us": latency_ps / PS_PER_US,
        "bound": max(times_ps, key=times_ps.__getitem__),
    }
    operands = operand_formats(layer, npu.formats)
    peak_macs = cycles * npu.array.pes * npu.array.macs_per_cycle(*operands) if placement else 0
    inputs, weights, outputs = placement.accesses if placement else (0, 0, 0)
    return row | {
        "mapping_efficiency": placement.mapping_efficiency if placement else 0.0,
        "utilization": step.macs / peak_macs if peak_macs else 0.0,
        "sram_input_reads": inputs,
        "sram_weight_reads": weights,
        "sram_output_writes": outputs,
    }
