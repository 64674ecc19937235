import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn.quantized import FloatFunctional
from torch.ao.quantization import quantize_fx

import npusim
from npusim.networks.model import Group, Lengths
from npusim.networks.readers.torch.reader import TorchReader

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning"
)


def read(module, x):
    return TorchReader(inputs=x).read(module, Lengths())


def products(module, x):
    layers = read(module, x).network(Group(2)).layers
    return [(y.groups, y.m, y.n, y.k, y.weight_elements, y.window) for y in layers if y.on_array]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.relu = nn.Conv2d(8, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU()
        self.sum, self.joined, self.scaled = FloatFunctional(), FloatFunctional(), FloatFunctional()

    def forward(self, x):
        y = self.sum.add_relu(self.relu(self.norm(self.conv(x))), x)
        return self.joined.cat([self.scaled.mul(y, y), x], 1)


def image_layers():
    return [
        nn.Conv2d(3, 8, 3, stride=2),
        Residual(),
        nn.Conv2d(16, 16, 3, groups=4, dilation=2),
        nn.Hardswish(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(16, 4, 2, 2),
        nn.LeakyReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Dropout(),
        nn.LayerNorm(4),
        nn.Linear(4, 5),
        nn.Sigmoid(),
    ]


NETS = {
    "images": (image_layers, (1, 3, 21, 21)),
    "sound": (lambda: [nn.Conv1d(2, 6, 5, 3), nn.ELU(), nn.ConvTranspose1d(6, 2, 3)], (1, 2, 40)),
    "volumes": (lambda: [nn.Conv3d(2, 4, 3), nn.BatchNorm3d(4)], (1, 2, 5, 5, 5)),
}


@pytest.mark.parametrize("name", NETS)
@pytest.mark.parametrize("way", ["eager", "graph", "observed", "aware"])
def test_static_quantization_keeps_the_products(name, way):
    layers, shape = NETS[name]
    x = torch.randn(shape)
    plain = nn.Sequential(quantization.QuantStub(), *layers(), quantization.DeQuantStub()).eval()
    module = copy.deepcopy(plain)
    module.qconfig = quantization.default_qconfig
    if way == "graph":
        module = quantize_fx.prepare_fx(module, quantization.get_default_qconfig_mapping(), (x,))
    elif way == "aware":
        module.qconfig = quantization.default_qat_qconfig_v2
        module = quantization.prepare_qat(module.train())
    else:
        module = quantization.prepare(module)
    module(x)
    convert = {"eager": quantization.convert, "graph": quantize_fx.convert_fx}.get(way)
    before = copy.deepcopy(module.state_dict())
    assert products(convert(module) if convert else module, 9 * x) == products(plain, x)
    if not convert:
        assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())


class Mixed(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.words, self.step, self.head = nn.Embedding(50, 8), step, nn.Linear(6, 6)

    def forward(self, tokens):
        y = self.step(self.words(tokens))
        return self.head(self.head(y[0] if isinstance(y, tuple) else y))


@pytest.mark.parametrize("dtype", [torch.qint8, torch.float16])
@pytest.mark.parametrize(
    "step",
    [
        nn.Linear(8, 6, bias=False),
        nn.LSTM(8, 3, 2, bidirectional=True),
        nn.GRU(8, 6, batch_first=True),
        nn.LSTMCell(8, 6),
        nn.GRUCell(8, 6),
        nn.RNNCell(8, 6),
        nn.RNNCell(8, 6, nonlinearity="relu"),
    ],
)
def test_dynamic_quantization_keeps_the_macs(step, dtype):
    plain, is_cell = Mixed(step), isinstance(step, nn.RNNCellBase)
    tokens = torch.randint(50, (5,) if is_cell else (5, 4))
    module = quantization.quantize_dynamic(plain, dtype=dtype)
    words = {"words": quantization.float_qparams_weight_only_qconfig}
    ours = read(quantization.quantize_dynamic(module, words), tokens).network(Group(1))
    twin = read(plain, tokens).network(Group(1))
    assert (ours.macs, ours.parameters) == (twin.macs, twin.parameters)
    assert [x.name for x in ours.layers[-2:]] == ["head", "head#2"]
    assert ours.layers[-1].reused_elements == 36


def test_a_quantized_module_has_its_own_formats():
    plain, x = nn.Sequential(nn.Linear(8, 4)), torch.ones(1, 8)
    formats = read(quantization.quantize_dynamic(plain), x).formats
    assert (formats.weights, formats.activations, read(plain, x).formats) == ("int8", "int8", None)


def test_floats_beside_quantized_weights_keep_their_width():
    plain = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Linear(8, 40), nn.LayerNorm(40))
    settings = {"reader": {"kind": "torch", "inputs": [1, 2, 8]}}
    found = npusim.layers(quantization.quantize_dynamic(plain), npu="nvdla", settings=settings)
    assert found.weight_bytes.tolist() == [4 * (6 + 3), 320 + 4 * 40, 4 * 80]
