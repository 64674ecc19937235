"""Measured times of GEMMs, vector operators and whole networks, and npusim's for the same work."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from npusim.base.errors import InputError, unknown_name
from npusim.base.progress import with_progress
from npusim.base.spec import paths_relative_to
from npusim.base.tables import Columns, Sheet, read_table
from npusim.base.totals import refuse_totals
from npusim.base.units import MAX_TIME_S, PS_PER_US
from npusim.base.unread_columns import NUMBER_FORMATS, refuse_unread
from npusim.compiler.lowering import Lowering
from npusim.compiler.placement import operand_formats
from npusim.compiler.plan import Target
from npusim.engine.standalone import alone_ps, workload_alone
from npusim.hardware.formats import size_bytes
from npusim.hardware.npu import Npu
from npusim.networks.graph.builder import Builder
from npusim.networks.layer import Layer, Network
from npusim.networks.model import Group, Model, OnePassModel
from npusim.networks.operators import COSTS
from npusim.networks.readers.csv.reader import ALIASES, gemm_sizes
from npusim.networks.readers.csv.rows import product_layer
from npusim.results.layers import emptied
from npusim.study.api import lone_deployment

MAX_MEASUREMENTS = 100_000
_LAYOUTS = ("m", "n", "k"), ("operator", "shape"), ("model",)
_ALIASES = ALIASES | {
    "latency_us": "time_us",
    "device_us": "time_us",
    "latency_ms": "time_ms",
    "device_ms": "time_ms",
    "model_file": "model",
}
_LENGTHS = ("batch", "seq", "new_tokens")
_UNSAID = {
    **NUMBER_FORMATS,
    r"(num)?(chips|npus|gpus|tpus|devices)|tp|(tensor|data|pipeline)parallel(size)?": ("1",),
    r"chip|board|(clock|freq(uency)?)([kmg]?hz)?": None,
}
_UNSAID_OF_NETWORKS = {r"(input|output|prompt|generated|context)(tokens|len|length)?|seq\w+": ()}
_UNSAID_OF_KERNELS = {r"batch|(num|n)?heads": ("1",), "hasweights": ("yes", "true", "1")}
_TO_US: dict[str, Callable[[np.ndarray, Npu], np.ndarray]] = {
    "time_us": lambda times, _: times,
    "time_ms": lambda times, _: times * 1e3,
    "cycles": lambda cycles, npu: cycles / npu.clock * 1e6,
    "inferences_per_s": lambda rates, _: 1e6 / rates,
}
_OPERATORS = {name: name for name in COSTS} | {"mul": "multiply", "sub": "add"}
_OPERATORS |= dict.fromkeys(("tanh", "sigmoid", "exp"), "elementwise")
_WEIGHT_ROWS = {"layer_norm": 2, "rms_norm": 1}


@dataclass(frozen=True, eq=False)
class Measurement:
    """One request, alone on the chip."""

    source: Path
    """Each file has the same say in a fit, however many rows it has."""
    line: int
    work: Mapping[str, Any]
    """The cells that say what was timed."""
    time_us: float
    model: Model
    passes: Sequence[Group]
    target: Target | None = None
    """A network's formats and attention. None for a lone kernel, whose operands start in DRAM."""
    weight: float = 1
    """Its say in a fit, against that of a usual row."""

    @staticmethod
    def of_layer(source: Path, line: int, work: Any, time_us: float, layer: Layer) -> "Measurement":
        network = Network((layer,))
        model = OnePassModel(layer.name, lambda _: network)
        return Measurement(source, line, work, time_us, model, [Group(1)])

    @property
    def identity(self) -> str:
        """The same for repeats of a measurement."""
        return repr(sorted(self.work.items()))

    def error(self, cause: str) -> InputError:
        return InputError(cause, self.source, self.line)

    def lowering(self, npu: Npu) -> Lowering:
        if self.target is None:
            return Lowering(self.model, Target(emptied(npu)))
        npu = npu.model_copy(update={"formats": self.target.formats, "faults": ()})
        return Lowering(self.model, replace(self.target, npu=npu))

    def simulated_us(self, npu: Npu) -> float:
        """The `latency_us` of `npusim layers` for a kernel, and a network's standalone time."""
        try:
            workload = workload_alone(self.lowering(npu), self.passes[:1])
            return alone_ps(workload, self.passes) / PS_PER_US
        except InputError as error:
            raise self.error(error.cause) from None

    def peak_shares(self, npu: Npu) -> tuple[float, float]:
        """The shares of the arrays' and of DRAM's peak that the measured time proves were reached.

        They count the first pass's MACs, and the bytes that no schedule could avoid moving.
        """
        lowering = self.lowering(npu)
        try:
            network, plans, *_ = lowering.lower((self.passes[0],))
        except InputError as error:
            raise self.error(error.cause) from None
        npu, cycles = lowering.target.npu, 0.0
        for plan, count in zip(plans, network.counts, strict=True):
            if plan.placement:
                speed = npu.array.macs_per_cycle(*operand_formats(plan.layer, npu.formats))
                cycles += count * plan.steps[0].macs / speed / npu.array.pes
        weight_bytes = lowering.need(self.passes[:1]).weight_bytes
        moved = max(0, weight_bytes - npu.buffer.total_bytes * npu.buffer.keep_weights)
        edges = network.total("external_elements") + network.layers[-1].output_elements
        moved += size_bytes(edges, npu.formats.activations) * npu.dram.holds_io
        time_s = self.time_us / 1e6
        return cycles / npu.clock / time_s, moved / npu.dram.bandwidth / time_s


def read_measurements(
    path: Path, npu: Npu, settings: Mapping[str, Any] | None = None
) -> list[Measurement]:
    """A file holds one of the three kinds. `settings` are keys of the networks' streams."""
    layouts = [(*layout, time) for layout in _LAYOUTS for time in _TO_US]
    names = [*dict.fromkeys(name for layout in layouts for name in layout)]
    table = read_table(Sheet(path, names, most_rows=MAX_MEASUREMENTS), *layouts, aliases=_ALIASES)
    column, *others = (each for each in _TO_US if each in table)
    if others:
        raise InputError(f"both {column} and {others[0]} give the time; keep one", path)
    times = table.numbers(column, 1 / PS_PER_US, MAX_TIME_S * 1e6)
    times_us = _TO_US[column](times, npu).tolist()
    if not any(all(name in table for name in layout) for layout in _LAYOUTS[:2]):
        refuse_unread(table, ("model", *_LENGTHS), _ALIASES, _UNSAID | _UNSAID_OF_NETWORKS)
        return list(_networks(table, times_us, npu, settings or {}))
    own = ("m", "n", "k", "groups", "batch") if "k" in table else ("operator", "shape")
    refuse_unread(table, own, _ALIASES, _UNSAID | _UNSAID_OF_KERNELS)
    if "k" in table:
        refuse_totals(table, [*map(table.numbers, "mnk"), times])
    kernels = _gemms(table) if "k" in table else _operators(table)
    return [
        Measurement.of_layer(path, line, work, time_us, layer)
        for line, time_us, (work, layer) in zip(table.lines, times_us, kernels, strict=True)
    ]


def _gemms(table: Columns) -> Iterator[tuple[dict[str, Any], Layer]]:
    for row, (m, n, k, groups) in enumerate(gemm_sizes(table).tolist()):
        layer = product_layer("", (m, n, k, groups), groups * m * k, (), kind="gemm")
        try:
            Network((layer,))
        except InputError as error:
            raise table.error(row, "", error.cause) from None
        yield {"m": m, "n": n, "k": k, "groups": groups}, layer


def operator_layer(operator: str, shape: Sequence[int]) -> Layer:
    """Sums and products are of two tensors, and norms are over the last axis."""
    net = Builder()
    inputs = [net.input(*shape) for _ in range(2 if operator in ("add", "multiply") else 1)]
    if operator in _WEIGHT_ROWS:
        inputs.append(net.weight(_WEIGHT_ROWS[operator], shape[-1]))
    return net.finish(net.apply(operator, "", *inputs)).layers[0]


def _operators(table: Columns) -> Iterator[tuple[dict[str, Any], Layer]]:
    for row, (name, text) in enumerate(
        zip(table.texts("operator"), table.texts("shape"), strict=True)
    ):
        operator = _OPERATORS.get(re.sub(r"[ _-]?norm$", "_norm", name.lower()).lstrip("_"))
        if operator is None:
            raise table.error(row, "operator", unknown_name("operator", name, _OPERATORS))
        sizes = re.split(r"\s*[xX×*,]\s*", text.strip("()[], "))
        if not all(re.fullmatch(r"[1-9]\d{0,17}", size) for size in sizes):
            raise table.error(row, "shape", f"expected sizes such as 8x512x768, not {text!r:.60}")
        try:
            layer = operator_layer(operator, list(map(int, sizes)))
        except InputError as error:
            raise table.error(row, "shape", error.cause) from None
        yield {"operator": name.lower(), "shape": "x".join(sizes)}, layer


def _networks(
    table: Columns, times_us: Sequence[float], npu: Npu, settings: Mapping[str, Any]
) -> Iterator[Measurement]:
    path = table.sheet.path
    counts = {key: table.numbers(key, 0, whole=True, default=0).tolist() for key in _LENGTHS}
    for row, name in enumerate(with_progress("Reading the networks", table.texts("model"))):
        keys = {key: column[row] for key, column in counts.items() if column[row]}
        try:
            with paths_relative_to(path.parent):
                deployment = lone_deployment(name, npu, {**settings, **keys})
        except InputError as error:
            raise table.error(row, "", str(error)) from None
        passes = deployment.model.passes(deployment.stream.batch)
        if deployment.stream.new_tokens is None:  # one forward pass, and not a default length
            passes = passes[:1]
        work = {"model": name, **keys}
        yield Measurement(
            path, table.lines[row], work, times_us[row], deployment.model, passes, deployment.target
        )
