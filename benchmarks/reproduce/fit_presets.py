"""Fits the presets' overheads to the measurements in `../shared/data`, and writes them out.

python -m benchmarks.reproduce.fit_presets [PRESET ...]
"""

import sys
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np

from benchmarks.reproduce.silicon_sets import SETS, as_measured
from benchmarks.reproduce.systems import llama_times
from npusim.base.documents import to_yaml
from npusim.base.storage import bundled, write_text
from npusim.explore.calibration.fit import fit, nested, settings_of
from npusim.explore.calibration.measurements import Measurement
from npusim.explore.calibration.peaks import weigh
from npusim.hardware.npu import Npu
from npusim.hardware.presets import published_preset, with_changes

_ANY_CHIP = ("launch", "call.start", "dram.efficiency", "array.efficiency")
_KERNELS = ("call.operand_efficiency", "vector.latency", "vector.reduction", "vector.costs.norm")
# Each chip fits only what its rows can show, so the fewer its rows, the fewer its parameters.
FITTED = {
    "tpu-v3": (*_ANY_CHIP, *_KERNELS, "vector.costs.softmax", "array.tap_rate"),
    "tpu-v4": (*_ANY_CHIP, *_KERNELS, "vector.costs.softmax", "vector.costs.elementwise"),
    "tpu-v6e": (*_ANY_CHIP, "vector.costs.softmax"),
    "ethos-u55": ("array.efficiency",),
}
RELATIVES = {"tpu-v1": "tpu-v3", "tpu-v2": "tpu-v3", "tpu-v5e": "tpu-v4", "tpu-v5p": "tpu-v4"}
# Llama 3.1 70B decodes on 16 TPU v5e faster than the TPU v4's share of the bandwidth would allow.
NOT_INHERITED = {"tpu-v5e": ("dram.efficiency",)}
_HEADING = "# Written by `python -m benchmarks.reproduce.fit_presets`. Don't edit it.\n"


def rows_of(preset: str) -> list[Measurement]:
    return [row for each in SETS if each.preset == preset for row in each.rows()]


def fitted_to(preset: str, rows: Sequence[Measurement]) -> Npu:
    """As it was measured. Rows that are faster than DRAM's peak have no say."""
    npu = as_measured(preset, published_preset(preset))
    evidence = weigh(rows, npu)
    possible = list(compress(rows, evidence.is_possible))
    return fit(npu, possible, evidence.least_shares(evidence.is_possible), FITTED[preset]).npu


def errors(rows: Sequence[Measurement], npu: Npu) -> np.ndarray:
    return np.array([row.simulated_us(npu) / row.time_us - 1 for row in rows])


def _changes(preset: str, values: dict[str, Any]) -> dict[str, Any]:
    """Those of these overheads that it takes, and doesn't have as published."""
    given, left_out = settings_of(published_preset(preset), values), NOT_INHERITED.get(preset, ())
    return nested({key: x for key, x in values.items() if x != given[key] and key not in left_out})


def _write(preset: str, changes: dict[str, Any], silicon: str) -> None:
    settings = changes | {"silicon": f"The {preset} preset {silicon}."}
    write_text(bundled("npus") / "fitted" / f"{preset}.yaml", _HEADING + to_yaml(settings))
    print(preset, settings, flush=True)


def _write_relative(preset: str, source: str, values: dict[str, Any]) -> None:
    changes, found = _changes(preset, values), "was never compared with silicon"
    if preset == "tpu-v5e":
        times = llama_times(with_changes(published_preset(preset), changes))
        error = (times["simulated_s"] / times["measured_s"] - 1).abs().mean()
        found = f"its mean error on silicon is {error:.0%}, on {len(times)} runs of 16 chips"
    _write(preset, changes, f"has {source}'s overheads, and {found}")


def main(presets: Sequence[str]) -> None:
    for preset in presets or FITTED:
        npu = fitted_to(preset, rows_of(preset))
        *others, last = (
            f"{np.abs(errors(each.rows(), npu)).mean():.0%} on {len(each.rows())} {each.what}"
            for each in SETS
            if each.preset == preset
        )
        found = f"{', '.join(others)} and {last}" if others else last
        values = settings_of(npu, FITTED[preset])
        _write(preset, _changes(preset, values), f"is fitted to silicon: its mean error is {found}")
        for relative in (name for name, source in RELATIVES.items() if source == preset):
            _write_relative(relative, preset, values)


if __name__ == "__main__":
    main(sys.argv[1:])
