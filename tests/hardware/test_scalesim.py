"""SCALE-Sim's own files, and its own results."""

import csv
import math
import re
from collections import defaultdict

import pytest

import npusim
from npusim.base.errors import InputError
from npusim.compiler.plan import Target
from npusim.hardware.presets import resolve_npu
from npusim.networks.model import Group, Lengths, reader_for

CONFIG = """[architecture_presets]
ArrayHeight: {array_rows}
ArrayWidth: {array_cols}
IfmapSramSzkB: 64
FilterSramSzkB: 32
OfmapSramSzkB: 16
Dataflow : {dataflow}
"""
SMALL = CONFIG.format(array_rows=4, array_cols=8, dataflow="os")
HEADERS = {"conv": "Layer,H,W,R,S,C,Filters,Stride,", "gemm": "Layer,M,N,K,"}
COLUMNS = {
    "conv": ["ifmap_h", "ifmap_w", "filt_h", "filt_w", "channels", "filters", "stride"],
    "gemm": ["M", "N", "K"],
}
REALLY_BAD = {"CSV-LSTM.csv": 2, "mlperf-MLPERF.csv": 219}


def saved(path, text):
    path.write_text(text)
    return path


def layers_of(path):
    return reader_for(path).read(path, Lengths()).network(Group(1)).layers


def test_cycles_are_scale_sims_plus_one_on_every_row(shared_data, tmp_path):
    runs = defaultdict(list)
    for row in csv.DictReader((shared_data / "scalesim" / "cycles.csv").read_text().splitlines()):
        runs[CONFIG.format(**row), row["kind"]].append(row)
    assert sum(map(len, runs.values())) == 1008
    for (config, kind), rows in runs.items():
        lines = [",".join(["x", *(row[each] for each in COLUMNS[kind]), ""]) for row in rows]
        topology = saved(tmp_path / "net.csv", "\n".join([HEADERS[kind], *lines]))
        target = Target(resolve_npu(saved(tmp_path / "chip.cfg", config)))
        for row, layer in zip(rows, layers_of(topology), strict=True):
            placement = target.plan(layer).placement
            assert placement.cycles == int(row["compute_cycles"]) + 1
            efficiency = pytest.approx(float(row["mapping_efficiency"]), abs=1e-5)
            assert 100 * placement.mapping_efficiency == efficiency
            # SCALE-Sim counts R + C writes too many in each fold of `os`.
            edge = int(row["array_rows"]) + int(row["array_cols"])
            excess = placement.folds * edge if row["dataflow"] == "os" else 0
            assert placement.accesses == (
                int(row["sram_ifmap_reads"]),
                int(row["sram_filter_reads"]),
                int(row["sram_ofmap_writes"]) - excess,
            )


def macs_by_regex(text):
    """A second reading, which shares nothing with the reader."""
    for sizes in re.findall(r"^[^,\t\n]+((?:[,\t] *\d+ *(?!:))+)", text, re.MULTILINE):
        numbers = [int(each) for each in re.findall(r"\d+", sizes)]
        if len(numbers) == 3:
            yield math.prod(numbers)
            continue
        h, w, r, s, channels, filters, stride = numbers[:7]
        positions = math.ceil((h - r + stride) / stride) * math.ceil((w - s + stride) / stride)
        yield positions * r * s * channels * filters


def test_every_topology_reads_or_is_refused_with_its_line(shared_data):
    paths = sorted((shared_data / "scalesim" / "topologies").iterdir())
    assert len(paths) == 16
    for path in paths:
        if path.name in REALLY_BAD:
            with pytest.raises(InputError) as caught:
                layers_of(path)
            assert (caught.value.file, caught.value.line) == (path, REALLY_BAD[path.name])
        else:
            expected = list(macs_by_regex(path.read_text("utf-8").replace("\n\t", "\n")))
            assert [layer.macs for layer in layers_of(path)] == expected, path.name


@pytest.mark.parametrize(
    ("name", "array", "kib", "is_limited"),
    [
        ("eyeriss", (12, 14, "ws"), (36, 72), False),
        ("google", (256, 256, "os"), (6144, 8192), True),
        ("scale", (32, 32, "ws"), (64, 128), False),
    ],
)
def test_every_config_reads(shared_data, name, array, kib, is_limited):
    npu = resolve_npu(shared_data / "scalesim" / "configs" / f"{name}.cfg")
    assert (npu.array.rows, npu.array.cols, npu.array.dataflow) == array
    assert (npu.buffer.weights / 1024, npu.buffer.activations / 1024) == kib
    assert npu.dram.bandwidth / npu.clock == (10 if is_limited else 10**6)


def test_bandwidth_is_not_the_weights_where_they_have_their_own(tmp_path):
    def latency_us(*lines):
        config = saved(
            tmp_path / "chip.cfg", "\n".join([SMALL, "InterfaceBandwidth: USER", *lines])
        )
        topology = saved(tmp_path / "net.csv", "name,compute_us,weight_bytes\nfc,0,8000")
        return npusim.layers(topology, config)["latency_us"].item()

    banks = "[layout]", "IfmapSRAMBankBandwidth: 16", "FilterSRAMBankBandwidth: 8"
    assert latency_us("Bandwidth: 2") == pytest.approx(4)
    assert latency_us("Bandwidth: 2", *banks) == pytest.approx(1)


def test_a_depthwise_layer_takes_as_long_as_its_channels_one_by_one(tmp_path):
    target = Target(resolve_npu(saved(tmp_path / "chip.cfg", SMALL)))
    rows = "\nDP,3,2,2,2,6,1,1,\none,3,2,2,2,1,1,1,"
    whole, one = map(target.plan, layers_of(saved(tmp_path / "net.csv", HEADERS["conv"] + rows)))
    assert whole.placement.cycles == 6 * one.placement.cycles


def test_a_config_reads_in_other_spellings_and_takes_overrides(tmp_path):
    typed = "\ufeff" + SMALL.replace("SzkB:", "Sz =").replace(": os", ": OS  # output")
    typed = typed.replace("ArrayWidth", "  arraywidth").replace("\n", "\r\n")
    clean = resolve_npu(saved(tmp_path / "chip.cfg", SMALL))
    assert resolve_npu(saved(tmp_path / "chip.cfg", typed)) == clean
    assert resolve_npu({"base": tmp_path / "chip.cfg", "clock": "2 GHz"}).clock == 2e9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SMALL + "SparsitySupport: true\nOptimizedMapping: true\n", "line 9: OptimizedMapping: "),
        (SMALL + "[layout]\nFilterCustomLayout: True\n", "line 9: FilterCustomLayout: .*layouts"),
        (SMALL + "UseRamulatorTrace: True\n", "line 8: UseRamulatorTrace: .*Ramulator"),
        (SMALL + "InterfaceBandwidth: USER\n", "Bandwidth: a SCALE-Sim config needs this key"),
        (SMALL + "ArrayWidth: 2\n", "line 8: this key is repeated"),
        (SMALL + "garbled\n", "line 8: expected KEY: VALUE"),
        (SMALL.replace(": os", ": rs"), "line 7: Dataflow: unknown value 'rs'"),
        (SMALL.replace(": 4", ": -4"), "line 2: ArrayHeight: expected one whole number"),
        (SMALL.replace(": 4", ": 9000000"), "line 2: ArrayHeight: .*limit"),
        (SMALL.replace(": 4", ": " + "9" * 5000), "line 2: ArrayHeight: .*limit"),
        ("name,m,n,k\n", "line 1: expected a section"),
    ],
)
def test_a_bad_config_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=f"chip.cfg.*{message}"):
        resolve_npu(saved(tmp_path / "chip.cfg", text))


@pytest.mark.parametrize(
    "header",
    ["Layer Name, M, N, K, Sparsity,\n", "name,m,n,k,sparsity,\n", "Layer, M, N, K,\n", ""],
)
def test_a_topologys_ratios_count_only_under_sparsity_support(tmp_path, header):
    """As in SCALE-Sim, K shrinks to the weights that are kept, and the folds follow."""
    (tmp_path / "net.csv").write_text(
        f"{header}a, 3, 5, 64, 3:4,\nb, 1, 5, 64, 1:4,\nc, 2, 5, 64,,\n"
    )
    (tmp_path / "short.csv").write_text("name,m,n,k\na,3,5,48\nb,1,5,16\nc,2,5,64\n")
    (tmp_path / "whole.csv").write_text("name,m,n,k\na,3,5,64\nb,1,5,64\nc,2,5,64\n")
    (tmp_path / "dense.cfg").write_text(SMALL)
    (tmp_path / "sparse.cfg").write_text(SMALL + "[sparsity]\nSparsitySupport : true\n")

    def cycles(model, config):
        return npusim.layers(tmp_path / model, tmp_path / config)["compute_cycles"].tolist()

    assert cycles("net.csv", "sparse.cfg") == cycles("short.csv", "dense.cfg")
    assert cycles("net.csv", "dense.cfg") == cycles("whole.csv", "dense.cfg")
    (tmp_path / "net.csv").write_text(f"{header}a, 3, 5, 64, 5:4,\n")
    with pytest.raises(npusim.InputError, match=r"line \d: .*expected N:M"):
        cycles("net.csv", "sparse.cfg")
