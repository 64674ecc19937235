"""Finds AI-MT's default thresholds: the pair with the best mean STP over the paper's mixes."""

from itertools import product
from statistics import mean

import npusim
from benchmarks.mixes import BATCH_ON, PAIRS, pair_study

SHARES = (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.5, 0.7, 1)


def mean_stp(backlog: float, free: float) -> float:
    scheduler = {"kind": "ai-mt", "backlog": backlog, "free": free}
    studies = (pair_study(pair, npu, scheduler=scheduler) for pair in PAIRS for npu in BATCH_ON)
    return mean(npusim.run(study).summary["stp"] for study in studies)


if __name__ == "__main__":
    scores = {}
    for thresholds in product(SHARES, SHARES):
        scores[thresholds] = mean_stp(*thresholds)
        print(
            f"backlog {thresholds[0]}, free {thresholds[1]}: {scores[thresholds]:.4f}", flush=True
        )
    print("best:", max(scores, key=scores.__getitem__))
