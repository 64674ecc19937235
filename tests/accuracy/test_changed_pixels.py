import numpy as np
import pytest
import torch
from torch import nn

from npusim.accuracy.inject import changed_pixels
from npusim.accuracy.inject.datapath import Datapath, hooks_of
from npusim.accuracy.inject.packed import PackedLinear
from npusim.accuracy.inject.products import Convolution
from npusim.base.spec import validate
from npusim.compiler.hooks import STORED, Flips, Requests
from npusim.study.deploying import prepare_deployments
from npusim.study.schema import Study


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "dilation"),
    [
        ((3, 2), (1, 1), (0, 0), (1, 1)),
        ((3, 2), (2, 1), (1, 2), (1, 3)),
        ((1, 1), (1, 1), (0, 0), (1, 1)),
        ((1, 1), (2, 2), (0, 0), (1, 1)),
    ],
)
def test_convolving_the_changed_pixels_gives_the_plain_sums(kernel, stride, padding, dilation):
    torch.manual_seed(0)
    rest = torch.randn(8, 3, *kernel), torch.randn(8), stride, padding, dilation
    clean, sources = Convolution(torch.randn(2, 3, 12, 11), *rest), np.array([1, 0, 1])
    faulty = Convolution(clean.inputs[sources], *rest)
    faulty.inputs[0, 2, 0, 10], faulty.inputs[2, 0, 4:6, 4] = 100, float("nan")
    clean_images = changed_pixels.CleanImages(clean.inputs, sources)
    linear = PackedLinear(clean.weights.permute(0, 2, 3, 1).flatten(1), None)
    sums = clean_images.convolved(clean_images.changed_in(faulty.inputs), clean, linear)
    assert 0 < len(sums.at) < 30
    whole = changed_pixels.CleanImages(clean.compute(), sources).whole(sums)
    torch.testing.assert_close(whole, faulty.compute(), equal_nan=True)


class Branching(nn.Module):
    """Residuals, a strided shortcut, and between them what a single pixel can't go through."""

    def __init__(self):
        super().__init__()
        kernels = [(2, 3, 1), (4, 1, 1), (4, 3, 1), (4, 3, 2), (4, 1, 2), *[(4, 3, 1)] * 4]
        self.c = nn.ModuleList(nn.Conv2d(n, 4, k, step, k // 2) for n, k, step in kernels)
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(36, 5)
        self.norm.running_mean.normal_()
        self.gain, self.places = nn.Parameter(torch.rand(4, 1, 1) + 1), torch.randn(6, 6)

    def forward(self, x):
        c = self.c
        x = self.norm(c[0](x)).relu()
        x = (c[2](nn.functional.relu6(c[1](x))) * self.gain + x).relu()
        x = nn.functional.silu(self.norm(c[3](x)) + c[4](x))
        x = c[5](x) + self.places
        x = c[7](nn.functional.max_pool2d(c[6](x), 2)).relu()
        return self.head(c[8](x).flatten(1))


def faulty_logits(module, images, faults, stream):
    stream = {"model": module, "accuracy": {"data": images}, **stream}
    study = {"npu": {"base": "faws-gpu", "faults": faults}, "streams": [stream], "requests": 1}
    (deployment,) = prepare_deployments(validate(Study, study))
    samples, random = deployment.campaign.model.samples, np.random.default_rng(0)
    (chunk,), flips = samples.scored(""), {}
    for layer in [] if faults else samples.runner.layers:  # some requests are hit twice
        rows = np.sort(random.choice(60, 8, replace=False))
        element = 0 * rows, random.integers(layer.m, size=8), random.integers(layer.n, size=8)
        is_whole = deployment.target.formats.activations == "int8"
        flips[layer.name] = Flips(
            rows, *element, np.full(8, 1 << (6 if is_whole else 24)), np.full(8, STORED)
        )
    datapath = Datapath(samples.precision, deployment.target, hooks_of(deployment.protections))
    sources = np.arange(60) % len(chunk.ids)
    logits = samples.runner.faulty(chunk.clean, datapath, Requests.new(range(60)), sources, flips)
    return logits[""], chunk.clean.joined[sources], samples.runner.is_local


@pytest.mark.parametrize(
    ("faults", "stream"),
    [
        (None, {}),
        (None, {"formats": {"activations": "int8", "weights": "int8", "accumulator": "int32"}}),
        (
            None,
            {
                "protections": [
                    {"kind": "tmr", "layers": "c.2"},
                    {"kind": "ranger", "layers": "c.3"},
                ]
            },
        ),
        ({"rate": 3e-3, "bits": 24, "layers": ["c.0", "c.3"]}, {}),
    ],
)
def test_following_changed_pixels_gives_what_whole_images_give(faults, stream, monkeypatch):
    torch.manual_seed(0)
    case = Branching().eval(), torch.randn(8, 2, 12, 12), faults, stream
    whole, clean, is_local = faulty_logits(*case)
    assert not any(is_local)
    assert ((whole - clean).abs().amax(1) > 1e-4).sum() > 10
    monkeypatch.setattr(changed_pixels, "_FEWEST_MACS", 0)
    tracked, _, is_local = faulty_logits(*case)
    assert is_local == [True] * 5 + [False, False, True, False, False]
    torch.testing.assert_close(tracked, whole, rtol=1e-5, atol=1e-5)
