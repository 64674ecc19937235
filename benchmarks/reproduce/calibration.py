"""The error of `npusim calibrate` on measured TPU v4 GEMMs, over ten splits, beside a roofline.

python -m benchmarks.reproduce.calibration [TIMES.csv]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import least_squares

import npusim

TIMES = Path(__file__).resolve().parents[3] / "shared" / "data" / "tpu-v4" / "gemm-times.csv"


def roofline_error(rows: pd.DataFrame) -> float:
    """Of launch + max(MACs ÷ peak, elements ÷ bandwidth), on the same split."""
    m, n, k = (rows[each].to_numpy(float) for each in "mnk")

    def errors(x: np.ndarray) -> pd.Series:
        busy_us = np.maximum(m * n * k / (x[1] * 1e8), (m * k + k * n + m * n) / (x[2] * 1e5))
        return (x[0] + busy_us) / rows.time_us - 1

    fits = (
        least_squares(lambda x: errors(x)[~rows.held_out], start, loss="soft_l1", f_scale=0.01)
        for start in ([1, 0.3, 1], [1, 0.6, 1.5], [1, 0.6, 3])
    )
    fit = min(fits, key=lambda each: each.cost)
    return errors(fit.x)[rows.held_out].abs().mean()


def main(times: str | Path = TIMES) -> None:
    splits = []
    for seed in range(10):
        calibration = npusim.calibrate(times, "tpu-v4", seed=seed)
        summary = calibration.summary
        errors = {key: summary[f"{key}_error"] for key in ("held_out", "uncalibrated")}
        splits.append(errors | {"roofline": roofline_error(calibration.rows)} | summary["fitted"])
    table = pd.DataFrame(splits)
    print(table.round(4).to_string())
    print(table[["held_out", "uncalibrated", "roofline"]].agg(["mean", "min", "max"]).round(4))


if __name__ == "__main__":
    main(*sys.argv[1:])
