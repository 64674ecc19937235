"""The planner against each single protection, on two models.

Run `python -m benchmarks.reproduce.planner`. It trains `fashion-cnn` on its first run.
"""

import npusim

SPREAD = {"lognormal": {"median": 1e-5, "sigma": 2}}
CASES = {
    "`digits-cnn`, exponent flips": {
        "npu": {"base": "faws-gpu", "faults": {"bits": "exponent", "rate": SPREAD}},
        "streams": [{"model": "digits-cnn", "accuracy": {}}],
        "plan": {"accuracy_floor": 0.97},
    },
    "`fashion-cnn`, exponent flips": {
        "npu": {"base": "faws-gpu", "faults": {"bits": "exponent", "rate": {"uniform": [0, 2e-5]}}},
        "streams": [{"model": "fashion-cnn", "accuracy": {}}],
        "plan": {"accuracy_floor": 0.88, "inferences": 1000},
    },
    "`digits-cnn` in int8 on `nvdla`, any bit": {
        "npu": {"base": "nvdla", "faults": {"rate": {"lognormal": {"median": 3e-5, "sigma": 2}}}},
        "streams": [{"model": "digits-cnn", "accuracy": {}}],
        "plan": {"accuracy_floor": 0.97},
    },
    "`digits-cnn` on `tpu-v2`, single faults": {
        "npu": "tpu-v2",
        "streams": [{"model": "digits-cnn", "accuracy": {"trials": 20000}}],
        "plan": {"sdc_ceiling": 0.005, "inferences": 10000},
    },
}


def main() -> None:
    print("| Case | Goal | Unprotected | Plan | Its loss | TMR's | Best single | Layers |")
    print("|---" * 8 + "|")
    for name, study in CASES.items():
        planned = npusim.plan(study)
        rows = planned.alternatives.set_index("protection")
        losses = rows["throughput_loss"]
        best = losses[rows["meets"]].drop("plan", errors="ignore").idxmin()
        chosen = planned.layers[planned.layers["protection"] != "none"]
        cells = [
            name,
            *(f"{x:.2%}" for x in (planned.summary["goal"], *rows["figure"][["none", "plan"]])),
            *(f"{x:.1%}" for x in losses[["plan", "tmr"]]),
            f"{best}, {losses[best]:.1%}",
            ", ".join(chosen["layer"] + " " + chosen["protection"]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
