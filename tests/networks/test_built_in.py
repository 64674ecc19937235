import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from npusim.base.errors import InputError
from npusim.networks.layer import Window
from npusim.networks.model import Group, Lengths
from npusim.networks.zoo.built_in import BuiltInReader


def network(name, batch=1, seq=None):
    return BuiltInReader().read(name, Lengths(seq)).network(Group(batch))


@pytest.mark.parametrize(
    ("name", "gmacs", "parameters"),
    [  # as torchvision and transformers publish them
        ("resnet18", 1.814, 11_689_512),
        ("resnet50", 4.089, 25_557_032),
        ("resnext50", 4.230, 25_028_904),
        ("mobilenet-v2", 0.301, 3_504_872),
        ("inception-v3", 5.713, 27_161_264),
        ("bert-base", 1.364, 109_482_240),
        ("bert-large", 4.845, 335_141_888),
    ],
)
def test_counts_are_the_published_ones(name, gmacs, parameters):
    assert round(network(name).macs / 1e9, 3) == gmacs
    assert network(name).parameters == parameters


@given(st.integers(1, 64), st.integers(1, 600))
def test_bert_follows_its_closed_form(batch, seq):
    width = 768
    block = 12 * seq * width**2 + 2 * seq**2 * width
    assert network("bert-base", batch, seq).macs == batch * (12 * block + width**2)


def test_xlnet_projects_the_distances_once_for_a_whole_batch():
    seq, width = 16, 1024
    each, shared = 12 * seq * width**2 + 4 * seq**2 * width, 2 * seq * width**2
    assert network("xlnet", batch=4).macs == 24 * (4 * each + shared)


def test_ncf_fetches_only_the_rows_that_it_looks_up():
    ncf = network("ncf", batch=3, seq=10)
    kernels = 256 * 256 + 256 * 128 + 128 * 64 + 128
    assert ncf.macs == 30 * kernels
    assert ncf.total("gathered_elements") == 30 * 2 * (64 + 128)
    assert ncf.total("weight_elements") == kernels + 256 + 128 + 64 + 1
    assert ncf.parameters == (138_493 + 26_744) * (64 + 128) + ncf.total("weight_elements")


def test_grouped_and_depthwise_layers_keep_their_groups():
    grouped = next(x for x in network("resnext50").layers if x.name == "layer2.0.conv2")
    assert (grouped.groups, grouped.m, grouped.n, grouped.k) == (32, 28 * 28, 8, 72)
    assert grouped.window == Window(input_rows=56, output_rows=28, kernel_rows=3, stride=2)
    depthwise = network("mobilenet-v2", batch=2).layers[1]
    assert (depthwise.groups, depthwise.m, depthwise.n, depthwise.k) == (32, 2 * 112 * 112, 1, 9)


def test_resnet_leaves_only_pooling_to_the_vector_engine():
    assert [x.name for x in network("resnet50").layers if not x.on_array] == ["maxpool", "avgpool"]


def test_only_attention_scores_stay_on_chip():
    held = [x.name.rpartition(".")[2] for x in network("bert-base").layers if x.on_chip]
    assert held == ["scores", "softmax"] * 12


@pytest.mark.parametrize("name", BuiltInReader.names())
def test_layers_have_unique_names_and_read_only_earlier_layers(name):
    layers = network(name, batch=2).layers
    assert len({x.name for x in layers}) == len(layers)
    assert all(source < place for place, x in enumerate(layers) for source in x.inputs)


def test_a_model_is_built_once():
    first, second = (BuiltInReader().read("bert-base", Lengths(seq)) for seq in (None, 16))
    assert first is second
    assert first.network(Group(4)) is second.network(Group(4))


@pytest.mark.parametrize(
    ("name", "lengths", "cause"),
    [
        ("resnet50", Lengths(seq=8), "seq: resnet50 has no sequence"),
        ("bert-base", Lengths(new_tokens=8), "doesn't generate"),
        ("bert-base", Lengths(seq=10**9), "limit"),
        ("resnet-50", Lengths(), "did you mean 'resnet50'"),
    ],
)
def test_bad_requests_are_refused(name, lengths, cause):
    with pytest.raises(InputError, match=cause):
        BuiltInReader().read(name, lengths)


def test_asking_the_readers_imports_no_extra():
    code = (
        "import sys, npusim.networks.zoo.built_in, npusim.networks.readers.onnx.reader;"
        "from npusim.networks.readers.torch import reader as torch_reader;"
        "assert not torch_reader.TorchReader.claims(object());"
        "assert not {'torch', 'onnx', 'transformers'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
