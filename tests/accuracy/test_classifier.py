import copy

import numpy as np
import pytest
import slow_array
import torch
from torch import nn

import npusim
from npusim.accuracy.inject.datapath import Datapath, hooks_of
from npusim.accuracy.inject.stand_ins import max_pool
from npusim.accuracy.models.scored.training import build
from npusim.accuracy.models.traced import faulty_pass, runner
from npusim.accuracy.tasks.classes import Top1
from npusim.base.errors import InputError
from npusim.base.spec import validate
from npusim.compiler.hooks import STORED, Flips, Requests
from npusim.compiler.odds import die_of
from npusim.compiler.placement import place
from npusim.networks.model import Group, Lengths
from npusim.networks.readers.torch.reader import TorchReader
from npusim.networks.zoo.trainable import RECIPES, TrainableReader
from npusim.study.deploying import prepare_deployments
from npusim.study.schema import Study

SMALL = {
    "base": "faws-gpu",
    "array": {"units": 2, "rows": 3, "cols": 4, "depth": {"default": 2, "conv": 2}},
}


class Residual(nn.Module):
    """With in-place operators, a batch norm, groups and a module that runs twice."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.body, self.head = nn.Conv2d(4, 4, 2, padding=1, dilation=2, groups=2), nn.Linear(16, 5)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.norm(self.stem(x)).relu_(), 3, 2, 1)
        y = self.body(self.body(x).relu_())
        y += x
        y *= torch.tensor([2.0, 1, 1, 1])[:, None, None]
        return self.head(y.view(len(y), -1))


class Attentive(nn.Module):
    """Its attention puts the tokens before the requests."""

    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(1, 1, 4))
        self.block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        tokens = torch.cat([self.first.expand(len(x), -1, -1), x[:, 0]], dim=1)
        return {"logits": self.head(self.block(tokens)[:, 0])}


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 5)

    def forward(self, x):
        return self.head(self.cells(x[:, 0])[0][:, -1])


class Wrapped(nn.Module):
    def __init__(self, change, inner=None):
        super().__init__()
        self.change, self.inner, self.head = change, inner, nn.Linear(16, 5)

    def forward(self, x):
        return self.head(self.change(self.inner(x) if self.inner else x).flatten(1))


@pytest.fixture
def images():
    torch.manual_seed(0)
    return torch.randn(24, 1, 4, 4)


def study_of(module, data, faults=None, npu=SMALL, accuracy=None, **stream):
    stream = {"model": module, "accuracy": {"data": data, **(accuracy or {})}, **stream}
    return {"npu": {**npu, "faults": faults}, "streams": [stream], "requests": 1}


def accuracy_of(*args, **options):
    return npusim.run(study_of(*args, **options)).summary["streams"][0]["accuracy"]


def logits_on_chip(study, flips=None):
    """In the data's order, with the deployment."""
    (deployment,) = prepare_deployments(validate(Study, study))
    samples, logits = deployment.campaign.model.samples, {}
    datapath = Datapath(samples.precision, deployment.target, hooks_of(deployment.protections))
    for chunk in samples.scored(""):
        own = flips(chunk.ids) if flips else None
        found = samples.runner.faulty(chunk.clean, datapath, Requests.new(chunk.ids), flips=own)
        rows = next(iter(found.values()))
        logits |= dict(zip(chunk.ids.tolist(), rows, strict=True))
    return torch.stack([logits[each] for each in sorted(logits)]), deployment


@pytest.mark.parametrize("protections", [[], [{"kind": "faws", "search": "random"}], ["retire"]])
@torch.no_grad()
def test_without_faults_outputs_equal_the_plain_models_under_any_mapping(images, protections):
    module = Residual().eval()
    logits, deployment = logits_on_chip(
        study_of(module, images, {"rate": 0}, protections=protections)
    )
    torch.testing.assert_close(logits, module(scored(images, deployment)), rtol=0, atol=1e-6)


@torch.no_grad()
def test_large_layers_give_the_plain_models_outputs(images):
    module = nn.Sequential(
        nn.Linear(4, 300), nn.Linear(300, 300), nn.Flatten(), nn.Linear(1200, 60)
    )
    wide = nn.Sequential(nn.Conv2d(1, 80, 3), nn.Conv2d(80, 80, 1, 3, padding=(0, 1)), nn.Flatten())
    for each in (module, wide):
        torch.testing.assert_close(logits_on_chip(study_of(each, images))[0], each(images))


def scored(images, deployment):
    return images[np.sort(deployment.campaign.model.samples.scored_ids)]


def slowly(module, images, deployment):
    """Every layer of a plain forward pass is replaced by the slow array's sums."""
    module, target = copy.deepcopy(module), deployment.target
    (flaw,), layers = die_of(target).flaws, iter([x for x in deployment.layers if x.on_array] * 99)

    def replaced(part, inputs, output):
        layer, x = next(layers), inputs[0]
        placement = place(layer, target.npu.array, target.formats)
        for _, numerics in hooks_of(deployment.protections):
            placement = numerics.place(layer, placement)
        if isinstance(part, nn.Conv2d):
            x = nn.functional.unfold(x, part.kernel_size, part.dilation, part.padding, part.stride)
        x = x.reshape(layer.groups, layer.k, -1).mT
        weights = part.weight.reshape(layer.groups, layer.n, -1).mT
        faults = lambda _, __, pe: [("flip", 31)] * int(flaw.rates[pe])  # noqa: E731
        sums = slow_array.sums(placement, x.numpy(), weights.numpy(), "fp32", 1, faults)
        sums = sums.swapaxes(1, 2).reshape(-1, layer.m) + part.bias.numpy()[:, None]
        return torch.tensor(sums).float().reshape(output.shape)

    for part in module.modules():
        if isinstance(part, nn.Conv2d | nn.Linear):
            part.register_forward_hook(replaced)
    return torch.cat([module(each[None]) for each in images])


@pytest.mark.parametrize(
    ("dataflow", "protections"),
    [("ws", []), ("is", ["retire"]), ("os", [{"kind": "faws", "search": "random"}])],
)
@torch.no_grad()
def test_a_whole_network_agrees_with_the_slow_array(images, dataflow, protections):
    module, npu = Residual().eval(), {**SMALL, "array": {**SMALL["array"], "dataflow": dataflow}}
    faults = {"bits": "sign", "permanent": True, "rate": {"share": 0.3}}
    logits, deployment = logits_on_chip(
        study_of(module, images[:3], faults, npu, protections=protections)
    )
    images = scored(images, deployment)
    assert (logits - module(images)).abs().max() > 0.05
    torch.testing.assert_close(logits, slowly(module, images, deployment), rtol=0, atol=1e-5)


@pytest.mark.parametrize("network", [Residual, Attentive])
@torch.no_grad()
def test_resuming_gives_what_running_every_layer_gives(images, network, monkeypatch):
    study = study_of(network().eval(), images, {"rate": 0.004, "bits": {"from": 20, "to": 25}})
    resumed, deployment = logits_on_chip(study)
    assert [x.name for x in deployment.campaign.model.samples.runner.layers] == [
        x.name for x in deployment.layers if x.on_array
    ]
    plain = study["streams"][0]["model"](images)
    changed = (resumed - (plain["logits"] if network is Attentive else plain)).abs().amax(1) > 1e-5
    assert 3 < changed.sum() < 21
    monkeypatch.setattr(faulty_pass, "differs", lambda first, _: np.ones(len(first), bool))
    monkeypatch.setattr(runner, "_MOST_ROWS", 1)
    torch.testing.assert_close(logits_on_chip(study)[0], resumed, rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_a_single_flip_changes_what_a_plain_hook_changes(images):
    module = Residual().eval()

    def flips(ids):
        element = np.zeros_like(ids), ids % 16, ids % 4
        return {
            "stem": Flips(
                np.arange(len(ids)), *element, np.full(len(ids), 1 << 31), np.full(len(ids), STORED)
            )
        }

    def negate(_, __, output):
        for row in range(len(output)):
            output[row, row % 4].view(-1)[row % 16] *= -1

    logits = logits_on_chip(study_of(module, images), flips)[0]
    module.stem.register_forward_hook(negate)
    torch.testing.assert_close(logits, module(images), rtol=0, atol=1e-6)


def test_hits_depend_on_the_seed_and_not_on_batches_or_threads(images, monkeypatch):
    def hits(settings):
        table = npusim.run(study_of(module, images, {"rate": 0.01}), settings).tables["samples"]
        return dict(zip(table["sample"], table["hits"], strict=True))

    module, threads = Residual(), torch.get_num_threads()
    usual = hits({})
    assert usual != hits({"seed": 1})
    assert hits({"streams.0.accuracy.samples": 5}).items() <= usual.items()
    monkeypatch.setattr(runner, "_MOST_ROWS", 5)
    torch.set_num_threads(2)
    try:
        assert hits({"streams.0.batch": 3}) == usual
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("network", [Attentive, Recurrent])
def test_time_and_values_count_the_same_hits(images, network):
    study = study_of(network(), images, {"rate": {"uniform": [0, 0.2]}, "bits": 0})
    stream = npusim.run(study).summary["streams"][0]
    expected = 24 * stream["expected_hits_per_request"]
    assert stream["accuracy"]["hits"] == pytest.approx(expected, abs=4 * expected**0.5)


@pytest.mark.parametrize("name", ["fp16", "bf16", "fp8", "int8", "int4"])
@torch.no_grad()
def test_clean_uses_the_formats(name):
    torch.manual_seed(0)
    module, inputs = nn.Linear(6, 3, bias=False), torch.randn(8, 6).repeat(20, 1)

    def stored(tensor):
        if name.startswith("int"):
            scale = tensor.abs().max() / {"int8": 127, "int4": 7}[name]
            return (tensor / scale).round() * scale
        return tensor.to(slow_array._TYPES[name]).float()

    formats = {"weights": name, "activations": name}
    logits = logits_on_chip(study_of(module, inputs, formats=formats))[0]
    expected = stored(stored(inputs[:8]) @ stored(module.weight).T)
    step = 1.01 * float(expected.abs().max()) / {"int8": 127, "int4": 7}.get(name, 1e6)
    assert torch.cdist(logits, expected, float("inf")).amin(1).max() <= step
    assert not torch.allclose(logits.unique(dim=0), module(inputs[:8]).unique(dim=0), atol=1e-5)


def test_labels_give_accuracy_and_none_give_agreement(images):
    module = Residual().eval()
    labels = module(images).argmax(1)
    labels[:6] = (labels[:6] + 1) % 5
    labelled = accuracy_of(module, torch.utils.data.TensorDataset(images, labels))
    assert (labelled["measure"], labelled["clean"], labelled["samples"]) == ("accuracy", 0.75, 24)
    assert labelled["clean_interval"][0] < 0.75 < labelled["clean_interval"][1]
    assert accuracy_of(module, (images.numpy(), labels)) == labelled
    bare = accuracy_of(module, images)
    assert (bare["measure"], bare["clean"]) == ("agreement", 1)


def test_a_nan_is_a_wrong_answer():
    scores = torch.tensor([[float("nan"), 0], [0, 1]])
    assert Top1().judged({"": scores}, {"": scores}, np.zeros(2))[0].tolist() == [-1, 1]


def test_the_users_module_is_left_as_it_was(images):
    module = Residual().double().train()
    before = copy.deepcopy(module.state_dict())
    accuracy_of(module, images, {"rate": 0.1}, formats={"weights": "int4"})
    assert module.training
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


class TokensFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.each, self.head = nn.Linear(4, 6), nn.Linear(6, 5)

    def forward(self, x):
        return self.head(self.each(x[:, 0].transpose(0, 1)).relu().cumsum(0).mean(0))


@torch.no_grad()
def test_neither_a_blank_first_sample_nor_frozen_weights_change_the_faults(images):
    module, faults = TokensFirst(), {"rate": 0.01, "bits": "sign"}
    usual = logits_on_chip(study_of(module, images, faults))[0]
    images[0] = 0
    blank = logits_on_chip(study_of(module.requires_grad_(False), images, faults))[0]
    assert (usual[1:] - module(images)[1:]).abs().max() > 0.01
    torch.testing.assert_close(blank[1:], usual[1:])


def test_an_operator_that_takes_no_faults_is_named(images):
    module = Wrapped(lambda x: torch.cdist(x, x))
    with pytest.raises(InputError, match="can't be injected into _cdist"):
        accuracy_of(module, images, {"rate": 0.1})
    assert accuracy_of(module, images, {"rate": 0.1, "layers": "head"})["hits"]


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (Wrapped(lambda x: x + torch.rand_like(x)), "is random"),
        (Wrapped(lambda x: x.log()), "holds a NaN"),
        ("resnet18", "only shapes"),
    ],
)
def test_models_that_would_give_wrong_numbers_are_refused(images, module, cause):
    with pytest.raises(InputError, match=cause):
        accuracy_of(module, images)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("digits-cnn", 38_282), ("mnist32-cnn", 6_703_594), ("fashion-cnn", 1_633_866)],
)
def test_built_in_shapes_are_those_of_the_real_modules(name, parameters):
    recipe = RECIPES[name]
    written = TrainableReader().read(name, Lengths()).network(Group(2))
    traced = TorchReader(inputs=[1, 1, recipe.side, recipe.side]).read(build(recipe), Lengths())
    assert written.parameters == parameters
    assert [x[:6] for x in written.layers if x.on_array] == [
        x[:6] for x in traced.network(Group(2)).layers if x.on_array
    ]


@pytest.mark.parametrize("options", [([2],), ([3, 2], [2, 1], [1, 0]), ([2], [2], [0], [1], True)])
def test_fast_pooling_equals_pytorchs(options):
    images = torch.randn(2, 3, 7, 9, generator=torch.Generator().manual_seed(0))
    images[0, 0, 2, 2] = float("nan")
    expected = torch.ops.aten.max_pool2d(images, *options)
    torch.testing.assert_close(max_pool(images, *options), expected, rtol=0, atol=0, equal_nan=True)


def test_more_hits_than_can_be_injected_are_refused():
    module = nn.Conv2d(1, 64, 32, padding=48), nn.AdaptiveAvgPool2d(1)
    with pytest.raises(InputError, match="hits to inject is past the limit"):
        accuracy_of(nn.Sequential(*module), torch.ones(1000, 1, 1, 1), {"rate": 1})
