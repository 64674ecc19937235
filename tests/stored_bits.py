"""A small network on a chip whose memories have faults."""

import torch
from torch import nn

import npusim
from npusim.accuracy.inject.ecc import with_ecc
from npusim.accuracy.tasks.base import main_of
from npusim.base.spec import validate
from npusim.compiler.hooks import Requests
from npusim.study.deploying import prepare_deployments

FORMATS = {
    name: {"weights": name, "activations": name, "accumulator": sums}
    for name, sums in (("fp32", "fp32"), ("bf16", "fp32"), ("int8", "int32"))
}


def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 6, 3, groups=2), nn.ReLU()
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(24, 5, bias=False)).eval()
    images = torch.randn(600, 2, 8, 8)
    with torch.no_grad():  # so that every class occurs
        means = module[:-1](images).mean(0)
        module[-1].weight -= module[-1].weight @ means[:, None] * means / (means @ means)
    return module, images


MODULE, IMAGES = network()


def study(faults, name="fp32", samples=400, protections=(), **npu):
    accuracy = {"data": IMAGES, "samples": samples, "search_samples": 200}
    return {
        "npu": {"base": "memory-centric", "formats": FORMATS[name], "faults": faults, **npu},
        "streams": [{"model": MODULE, "accuracy": accuracy, "protections": protections}],
        "requests": 1,
    }


def outputs(given):
    """The samples that are scored, and the network's outputs for them on the die."""
    (deployment,) = prepare_deployments(validate(npusim.Study, given))
    model = deployment.campaign.model
    (chunk,) = model.samples.scored("")
    datapath = model.datapath(with_ecc(deployment.protections, deployment.target))
    found = model.samples.runner.faulty(chunk.clean, datapath, Requests.new(chunk.ids))
    return chunk.ids, main_of(found)
