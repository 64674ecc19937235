"""The tables of docs/memory-faults.md: `python -m benchmarks.reproduce.memories [TABLE]...`"""

from itertools import product

import numpy as np
import torch
from sklearn.datasets import load_digits

import npusim
from benchmarks.reproduce.redundancy import Rows, print_tables
from npusim.accuracy.data.finding import open_data
from npusim.accuracy.data.samples import InputForm
from npusim.accuracy.models.scored.training import trained
from tests.plain_injector import PlainInjector

SUMS = {"fp32": "fp32", "bf16": "fp32", "int8": "int32"}
RATES = {
    ("weights", True): (1e-6, 1e-5, 1e-4),
    ("weights", False): (1e-3, 1e-2, 3e-2),
    ("activations", True): (1e-5, 1e-4, 1e-3),
    ("activations", False): (1e-3, 1e-2, 3e-2),
}


def curves() -> Rows:
    """Agreement of digits-cnn with its clean self, on 1,000 images: ours, then the plain one's."""
    module = trained("digits-cnn", open_data("digits", InputForm()).training).eval()
    images = torch.tensor(load_digits().images[:, None] / 16, dtype=torch.float32)
    for tensor, name in product(("weights", "activations"), SUMS):
        formats = {"weights": name, "activations": name, "accumulator": SUMS[name]}
        row, injector = {"Tensor": tensor, "Format": name}, PlainInjector(module, name, images)
        for column, rate in zip(
            ("Low", "Middle", "High"), RATES[tensor, name != "int8"], strict=True
        ):
            faults = {"site": "buffer", "tensors": tensor, "rate": rate}
            npu = {"base": "memory-centric", "formats": formats, "faults": faults}
            stream = {"model": module, "accuracy": {"data": images}}
            result = npusim.run({"npu": npu, "streams": [stream], "requests": 1})
            ours, random = (
                result.summary["streams"][0]["accuracy"]["unprotected"],
                np.random.default_rng(0),
            )
            scored = images[result.tables["samples"]["sample"].to_numpy(copy=True)]
            theirs = np.mean(
                [injector.agreement(x, tensor, rate, random)[0] for x in scored.split(100)]
            )
            row[f"{column} rate"] = f"{rate:.0e}: {ours:.1%}, {theirs:.1%}"
        yield row


def agreement() -> Rows:
    """Events for each request of digits-cnn: in timing runs of 20,000, then campaigns of 2,985."""
    for site, tensor, ecc, rate in (
        ("dram", "weights", "secded", 1e-4),
        ("dram", "weights", "secded", 1e-3),
        ("dram", "weights", "parity", 1e-5),
        ("buffer", "weights", "parity", 1e-6),
        ("buffer", "activations", "secded", 3e-4),
    ):
        faults = {"site": site, "tensors": tensor, "rate": rate}
        npu = {"base": "memory-centric", "faults": faults, site: {"ecc": ecc}}
        study = {"npu": npu, "streams": [{"model": "digits-cnn", "accuracy": {}}], "requests": 4000}
        runs = [npusim.run(study | {"seed": seed}).summary["streams"][0] for seed in range(5)]
        row = {"Faults": f"{tensor} in {site}, {rate:.0e}", "ECC": ecc}
        for key in ("corrections", "refetches", "retries", "failed"):
            timed = np.mean([each[key] / 4000 for each in runs])
            counted = np.mean([x["accuracy"][key] / x["accuracy"]["samples"] for x in runs])
            row[key.capitalize()] = f"{timed:.3g}, {counted:.3g}" if counted > 0.01 else "–"
        cases = (
            np.mean([x["accuracy"][key] for x in runs]) for key in ("unprotected", "protected")
        )
        yield row | {"Accuracy": "{:.1%} → {:.1%}".format(*cases)}


def self_test() -> Rows:
    """A test of 128 patterns every 20 µs on memory-centric, for 200 ms."""
    models = {"BERT-base, 16 tokens": {"model": "bert-base", "seq": 16}, "ResNet-50": "resnet50"}
    for (name, stream), scheduler in product(models.items(), ("double-buffer", "layerweaver")):
        study = {"streams": [stream], "scheduler": scheduler, "duration": "200 ms"}
        test = {"npu.self_test": {"period": "20 us", "patterns": 128}}
        bare, tested = (npusim.run(study, each).summary for each in ({}, test))
        (figures,) = tested["upkeep"]
        slowdown = tested["streams"][0]["latency_mean_s"] / bare["streams"][0]["latency_mean_s"]
        times = (figures[f"time_to_detect_{each}_s"] * 1e6 for each in ("mean", "max"))
        yield {
            "Beside": name,
            "Scheduler": scheduler,
            "Of the array's time": f"{figures['matrix_busy']:.1%}",
            "Throughput lost": f"{1 - 1 / slowdown:.1%}",
            "Time to detect, mean and longest": "{:,.0f} and {:,.0f} µs".format(*times),
        }


if __name__ == "__main__":
    print_tables(curves, agreement, self_test)
