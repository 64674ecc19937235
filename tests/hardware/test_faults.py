import os
import weakref

import numpy as np
import pandas as pd
import pytest

import npusim
from npusim.base.errors import InputError
from npusim.hardware.die import Flaw, draw_die, kept_with_flaws
from npusim.hardware.fault_maps import read_map
from npusim.hardware.faults import Damage, FaultProfile
from npusim.hardware.presets import resolve_npu


def npu_with(faults, base="tpu-v1", **more):
    return resolve_npu({"base": base, "faults": faults, **more})


def rates(rate, seed=0, chip=0, base="tpu-v1", **profile):
    return draw_die(npu_with({"rate": rate, **profile}, base), seed, chip).flaws[0].rates


def test_each_spread_has_its_distribution():
    assert (rates(0.25) == 0.25).all()
    assert np.quantile(rates({"uniform": [0.1, 0.3]}), [0, 0.5, 1]) == pytest.approx(
        [0.1, 0.2, 0.3], abs=0.002
    )
    logs = np.log(rates({"lognormal": {"median": 1e-6, "sigma": 2}}) / 1e-6)
    assert (logs.mean(), logs.std()) == pytest.approx((0, 2), abs=0.03)
    assert rates({"share": 0.25}).sum() == 256 * 64
    assert sorted(rates({"count": 2, "value": 0.5}).ravel())[-3:] == [0, 0.5, 0.5]
    patch = rates({"clustered": {"peak": 0.5, "clusters": 1, "radius": 3}})[0]
    row, col = np.unravel_index(patch.argmax(), patch.shape)
    assert patch[row, [col, col - 3]] == pytest.approx([0.5, 0.5 * np.exp(-0.5)])


def test_a_permanent_rate_is_the_share_of_broken_pes():
    broken = rates(0.1, kind="dead")
    assert set(broken.ravel()) == {0, 1}
    assert broken.mean() == pytest.approx(0.1, abs=0.005)


def test_a_die_depends_on_the_seed_and_the_chip_but_not_on_the_scale():
    usual = rates({"uniform": [0, 0.5]})
    np.testing.assert_allclose(rates({"uniform": [0, 0.05]}) * 10, usual)
    for other in (rates({"uniform": [0, 0.5]}, seed=1), rates({"uniform": [0, 0.5]}, chip=1)):
        assert abs(np.corrcoef(usual.ravel(), other.ravel())[0, 1]) < 0.02


def test_bits_and_kinds_name_the_formats_own():
    def damages(name, **profile):
        return npu_with({"rate": 0, **profile}).faults[0].damages(name)

    assert sum(each.toggle for each in damages("fp32", bits="exponent")) == 0x7F800000
    assert sum(each.toggle for each in damages("fp16", bits="exponent")) == 0x7C00
    assert sum(each.toggle for each in damages("fp32", bits={"from": 23, "to": 29})) == 0x3F800000
    assert damages("int8", kind="stuck-1", bits="sign") == (Damage(0x80, 0x80),)
    assert damages("fp32", kind="truncate", keep=7) == (Damage(0xFFFF),)


@pytest.mark.parametrize(
    "rate", [0.5, {"uniform": [0, 1]}, {"count": 3}, {"lognormal": {"median": 0.1}}]
)
def test_a_profile_survives_being_saved(rate):
    npu = npu_with([{"rate": rate, "bits": {"from": 1, "to": 3}}, {"kind": "dead", "rate": rate}])
    assert npu.changed() == npu


def test_maps_are_read_from_csv_and_npy_and_again_after_an_edit(tmp_path):
    given = np.random.default_rng(0).random((10, 1, 32))
    np.save(tmp_path / "map.npy", given)
    np.savetxt(path := tmp_path / "map.csv", given[:, 0], delimiter=",")
    for rate in (path, {"map": str(tmp_path / "map.npy")}):
        np.testing.assert_allclose(rates(rate, base="faws-gpu"), given)
    np.savetxt(path, given[:, 0] / 2, delimiter=";")
    os.utime(path, ns=(0, 1))
    np.testing.assert_allclose(rates(path, base="faws-gpu"), given / 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (np.zeros((32, 10)), "shape is 32 × 10, but this die's is 10 × 1 × 32"),
        (np.full((10, 32), 1.5), "1.5 at unit 0, row 0, column 0 is outside 0 to 1"),
        (np.full((10, 32), np.nan), "outside 0 to 1"),
        (np.array([{}]), "not a .npy file of numbers"),
    ],
)
def test_a_bad_map_is_refused_by_name(tmp_path, content, cause):
    np.save(path := tmp_path / "map.npy", content)
    with pytest.raises(InputError, match=cause) as caught:
        rates(path, base="faws-gpu")
    assert caught.value.file == path


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        ({"rate": 1.5}, "npu.faults.0.rate: a rate is a probability, from 0 to 1"),
        ({"rate": {"uniform": [-1, 0]}}, "npu.faults.0.rate.uniform.0"),
        ({"rate": {"uniform": [0.2, 0.1]}}, "lowest rate first"),
        ({"rate": {"count": 1, "share": 0.1}}, "give a number, or one of"),
        ({"rate": {"count": 10**6}}, "only 65,536 PEs"),
        ({"rate": 0.1, "bits": "exponent"}, "npu.faults.0.bits: int32 is an integer format"),
        ({"rate": 0.1, "bits": 32}, "no format has a bit 32"),
        ({"rate": 0.1, "bits": {"from": 5, "to": 2}}, "names no bit"),
        ({"rate": 0.1, "kind": "truncate"}, "no mantissa"),
        ({"rate": 0.1, "kind": "zero", "bits": 3}, "no choice of bits"),
        ({"rate": 0.1, "layers": "c9"}, "npu.faults.0.layers: unknown layer 'c9'"),
    ],
)
def test_a_bad_profile_is_refused_with_its_key(faults, message):
    with pytest.raises(InputError, match=message):
        npusim.run({"npu": {"base": "tpu-v1", "faults": faults}, "streams": ["digits-cnn"]})


def test_bits_are_checked_against_each_streams_accumulator():
    stream = {"model": "digits-cnn", "formats": {"accumulator": "fp16"}}
    with pytest.raises(InputError, match="fp16 has no bit 23"):
        npusim.run(
            {"npu": {"base": "faws-gpu", "faults": {"rate": 0, "bits": 23}}, "streams": [stream]}
        )


@pytest.mark.parametrize(
    "options",
    [{}, {"index": False}, {"header": False}, {"sep": ";", "decimal": ",", "index_label": "row"}],
)
@pytest.mark.parametrize("labels", [{}, {"index": ["r0", "r1", "r2"], "columns": [1, 2, 3, 4]}])
def test_a_map_may_name_its_rows_and_columns(tmp_path, options, labels):
    rates = np.arange(12).reshape(3, 4) / 16
    pd.DataFrame(rates, **labels).to_csv(tmp_path / "map.csv", **options)
    assert read_map(tmp_path / "map.csv", (1, 3, 4)).tolist() == [rates.tolist()]
    for other in ((1, 4, 4), (1, 3, 5)):
        with pytest.raises(InputError):
            read_map(tmp_path / "map.csv", other)


def test_tables_made_for_a_die_do_not_keep_it():
    made = kept_with_flaws(4)(lambda flaws, factor: flaws[0].rates * factor)
    flaws = (Flaw(FaultProfile(rate=1), np.ones(3), None),)
    assert made(flaws, 2) is made(flaws, 2)
    table = weakref.ref(made(flaws, 2))
    del flaws
    assert table() is None
