import json

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from npusim.base.errors import InputError
from npusim.base.spec import validate
from npusim.networks.model import Group, Lengths, reader_for
from npusim.networks.readers.onnx.reader import OnnxReader
from npusim.networks.readers.torch.reader import TorchReader
from npusim.networks.zoo.built_in import BuiltInReader


class Wired(nn.Module):
    def __init__(self, wiring, **parts):
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def read(source, inputs=None, batch=1, seq=None, **options):
    reader = validate(TorchReader, {"inputs": inputs, **options})
    return reader.read(source, Lengths(seq)).network(Group(batch))


def counted_macs(module, *inputs):
    # Its fused kernels are opaque to the counter.
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        was_on, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
        try:
            module(*inputs)
        finally:
            torch.backends.mkldnn.enabled = was_on
    return counter.get_total_flops() // 2


def routed(self, x):
    choice, y = self.gate(x).argmax(-1), torch.zeros_like(x)
    for number, expert in enumerate(self.experts):
        y[choice == number] = expert(x[choice == number])
    return y


def small_cnn():
    features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2))
    return Wired(
        lambda self, x: self.head(functional.gelu(self.features(x)).flatten(1)),
        features=features,
        head=nn.Linear(72, 10),
    )


CASES = {
    "dilated": (lambda: nn.Conv1d(4, 6, 3, groups=2, dilation=2, padding="same"), [1, 4, 20]),
    "unbatched": (lambda: nn.Conv2d(4, 6, 3, padding=1, padding_mode="circular"), [4, 9, 9]),
    "volume": (lambda: nn.Conv3d(4, 6, 3, stride=2), [2, 4, 9, 9, 9]),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), [1, 4, 9, 9]),
    "lstm": (lambda: nn.LSTM(8, 16, 2, bidirectional=True, batch_first=True), [2, 5, 8]),
    "projected": (lambda: nn.LSTM(8, 16, 2, proj_size=4), [5, 2, 8]),
    "gru": (lambda: nn.GRU(8, 16, bias=False), [5, 8]),
    "cell": (lambda: nn.LSTMCell(8, 16), [2, 8]),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), [2, 7, 32]),
    "lazy": (lambda: nn.Sequential(nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d()), [1, 3, 8, 8]),
    "routed": (
        lambda: Wired(routed, gate=nn.Linear(8, 2), experts=nn.ModuleList([nn.Linear(8, 8)] * 2)),
        [6, 8],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_counts_match_pytorchs_own(case):
    build, shape = CASES[case]
    module, x = build(), torch.randn(shape, generator=torch.Generator().manual_seed(0))
    network = read(module, x)
    assert network.macs == counted_macs(module, x)
    assert network.total("parameters") == sum(each.numel() for each in module.parameters())


def test_layers_are_named_by_their_module_path():
    layers = read(small_cnn(), [1, 3, 8, 8], batch=5).layers
    assert [x.name for x in layers] == ["features.0", "features.3", "gelu", "head"]
    assert [x.m for x in layers] == [5 * 36, 0, 0, 5]


def test_the_module_is_left_as_it_was():
    module = small_cnn().train()
    before = {name: value.clone() for name, value in module.state_dict().items()}
    assert isinstance(reader_for(module), TorchReader)
    read(module, [1, 3, 8, 8])
    assert all(part.training and not part._forward_hooks for part in module.modules())
    assert all(torch.equal(value, before[name]) for name, value in module.state_dict().items())


def test_a_meta_module_may_make_and_inspect_tensors_of_its_own():
    def wiring(self, x, mask):
        y = torch.zeros(x.shape)
        y[:, :2] = self.fc(x + torch.arange(10**5))
        return self.fc(y) if mask.all() else y

    module = Wired(wiring, fc=nn.Linear(10**5, 2, device="meta"))
    for fill, runs in ((True, 2), (False, 1)):
        network = read(module, {"x": [3, 10**5], "mask": torch.full((3,), fill)})
        assert network.macs == runs * 6 * 10**5


def test_writes_in_place_keep_every_part_alive():
    def wiring(self, x):
        y = x.new_zeros(2, 8)
        y[:, :4], y[:, 4:] = self.a(x), self.b(x)
        return self.c(y)

    module = Wired(wiring, a=nn.Linear(3, 4), b=nn.Linear(3, 4), c=nn.Linear(8, 1))
    assert [x.inputs for x in read(module, [2, 3]).layers] == [(), (), (0, 1)]


def test_a_recurrent_layer_is_sized_without_running_every_step():
    lstm = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True, proj_size=4)
    module = Wired(lambda self, x: self.head(self.lstm(x)[0]), lstm=lstm, head=nn.Linear(8, 3))
    step = 2 * (32 * (6 + 4) + 8 * 4) + 2 * (32 * (8 + 4) + 8 * 4) + 8 * 3
    assert read(module, [2, 50, 6]).macs == 2 * 50 * step
    with pytest.raises(InputError, match="recurrent steps is past the limit"):
        read(module, [1, 10**6, 6])


def test_resizing_costs_what_it_writes():
    smaller = nn.Upsample(size=(2, 3), mode="bilinear")
    assert read(smaller, [1, 4, 64, 64]).total("vector_ops") == 7 * 4 * 2 * 3


def test_seq_sizes_the_example():
    module = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 3))
    network = read(module, {"shape": [1, "seq"], "dtype": "int64"}, batch=2, seq=5)
    assert (network.macs, network.total("gathered_elements")) == (240, 80)


def test_an_unknown_operator_is_named_until_it_is_given_a_time():
    module = Wired(lambda self, x: self.fc(torch.matrix_exp(x[:, :3])), fc=nn.Linear(3, 2))
    with pytest.raises(InputError, match="cost of operator 'linalg_matrix_exp' is unknown"):
        read(module, [3, 4])
    for operator in ("linalg_matrix_exp", "matrix_exp"):
        timed, fc = read(module, [3, 4], batch=2, times={operator: "3 us"}).layers
        assert (timed.given_ps, fc.inputs) == (6 * 10**6, (0,))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "reader.inputs: Linear needs example inputs"),
        ({"inputs": [1, 5]}, r"doesn't run on inputs of shape \[1, 5\]"),
        ({"inputs": [1, -4]}, "positive whole numbers"),
        ({"inputs": "1x4"}, "expected a shape"),
        ({"inputs": {"shape": [1, 4], "dtype": "flaot32"}}, "did you mean 'float32'"),
        ({"inputs": [10**9, 10**9, 4]}, "limit"),
        ({"inputs": [1, 4], "seq": 8}, "no sequence length"),
    ],
)
def test_bad_inputs_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        read(nn.Linear(4, 2), **options)


def test_a_saved_modules_placeholder_says_what_it_is():
    with pytest.raises(InputError, match="<Net> stands for a Python object"):
        reader_for("<Net>")


def test_the_options_survive_being_saved():
    reader = TorchReader(
        inputs={"x": torch.ones(1, 3), "input_ids": [1, "seq"]}, times={"f": "1 us"}
    )
    assert validate(TorchReader, json.loads(reader.model_dump_json())) == reader


@pytest.fixture
def folder(tmp_path):
    def folder(**values):
        (tmp_path / "config.json").write_text(json.dumps(values))
        return tmp_path

    return folder


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("bert-base", {"model_type": "bert", "architectures": ["BertForMaskedLM"]}),
        (
            "resnet50",
            {
                "model_type": "resnet",
                "architectures": ["ResNetForImageClassification"],
                "num_labels": 1000,
            },
        ),
        (
            "mobilenet-v2",
            {
                "model_type": "mobilenet_v2",
                "architectures": ["MobileNetV2ForImageClassification"],
                "num_labels": 1000,
            },
        ),
        ("xlnet", {"model_type": "xlnet"}),
    ],
)
def test_transformers_models_have_the_built_in_totals(folder, name, config):
    built, traced = BuiltInReader().read(name, Lengths()).network(Group(1)), read(folder(**config))
    assert traced.parameters == built.parameters
    assert traced.macs == built.macs
    assert traced.total("weight_elements") == built.total("weight_elements")
    # transformers' XLNet also adds a zero to its scores.
    assert traced.total("vector_ops") == pytest.approx(built.total("vector_ops"), rel=0.01)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_an_exported_module_has_the_same_layers(tmp_path):
    module = small_cnn().eval()
    torch.onnx.export(module, torch.ones(1, 3, 8, 8), tmp_path / "cnn.onnx", dynamo=False)
    exported = OnnxReader().read(tmp_path / "cnn.onnx", Lengths()).network(Group(3))
    pairs = zip(exported.layers, read(module, [1, 3, 8, 8], batch=3).layers, strict=True)
    for theirs, ours in pairs:  # the exporter folds the batch norm's parameters away
        assert theirs._replace(name=ours.name, parameters=ours.parameters) == ours


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "mine", "auto_map": {"AutoModel": "code.Mine"}}, "own code is never run"),
        ({"model_type": "bert", "architectures": ["pipeline"]}, "unknown architecture"),
        ({"model_type": "bert", "num_hidden_layers": 10**9}, "limit"),
        ({"model_type": "bert", "hidden_size": 7}, "can't build it"),
        ({"name": "something else"}, "no model_type"),
    ],
)
def test_bad_configurations_are_refused_with_the_file(folder, config, cause):
    with pytest.raises(InputError, match=cause) as error:
        read(folder(**config))
    assert error.value.file.name == "config.json"


@pytest.mark.hub
def test_whisper_from_the_hub_follows_its_closed_form():
    width, frames, tokens = 384, 1500, 8
    front = 3 * width * (2 * frames * 80 + frames * width)
    encoder = 12 * frames * width**2 + 2 * frames**2 * width
    decoder = (14 * tokens + 2 * frames) * width**2 + 2 * tokens * (tokens + frames) * width
    macs = front + 4 * (encoder + decoder) + tokens * width * 51_865
    assert read("openai/whisper-tiny", seq=tokens).macs == macs


@pytest.mark.parametrize(
    ("step", "macs", "vector_ops"),
    [
        # The rows' norms, and then two adds and a root for each pair.
        (lambda m, x: torch.cdist(x[0, 0], m.table.weight), 32 * 16 * 40, 2 * 512 + 3 * 1280),
        (lambda m, x: torch.cdist(x[0, 0], m.table.weight, p=1), 0, 3 * 32 * 16 * 40),
        (lambda m, x: torch.fft.rfft2(x), 0, 5 * 512 * 9),
        (lambda m, x: torch.fft.ifft(x), 0, 5 * 512 * 4),
        (lambda m, x: functional.interpolate(x, 4, mode="bilinear", antialias=True), 0, 7 * 512),
        (lambda m, x: x.median(-1), 0, 512 * 4),
        (lambda m, x: torch.einsum("bcsd,kd->bk", x, m.table.weight), 16 * 40, 512),
    ],
)
def test_less_usual_operators_cost_their_work(step, macs, vector_ops):
    network = read(Wired(step, table=nn.Linear(16, 40)), [1, 1, 32, 16])
    assert (network.macs, network.total("vector_ops")) == (macs, vector_ops)
