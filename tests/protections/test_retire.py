import numpy as np
import pytest

import npusim
from npusim.base.errors import InputError


@pytest.fixture
def run(tmp_path):
    """A 64 × 8 × 4 GEMM on 4 × 4 PEs at 1 GHz, with these PEs dead."""
    (tmp_path / "net.csv").write_text("name,m,n,k\ng,64,8,4\n")

    def run(retire, dead=((1, 2),), **spares):
        rates = np.zeros((4 + spares.get("spare_rows", 0), 4 + spares.get("spare_cols", 0)))
        rates[tuple(zip(*dead, strict=True))] = 1
        np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", rates)
        array = {"units": 1, "rows": 4, "cols": 4, "depth": 1, **spares}
        npu = {"base": "faws-gpu", "array": array, "faults": {"kind": "dead", "rate": path}}
        protections = [] if retire is None else [{"kind": "retire", **retire}]
        stream = {"model": tmp_path / "net.csv", "protections": protections}
        summary = npusim.run({"npu": npu, "streams": [stream], "requests": 1}).summary
        cycles = round(summary["matrix_busy"] * summary["makespan_s"] * 1e9)
        return cycles, summary["streams"][0]["expected_hits_per_request"]

    return run


def test_retiring_removes_the_hits_and_adds_folds(run):
    assert run(None) == (2 * 64 + 10, 2 * 64)
    assert run({}) == run({"above": 0.5}) == (3 * 64 + 9, 0)
    assert run({"rows": 1}) == (4 * 64 + 8, 0)


def test_a_sound_chip_keeps_all_its_columns():
    study = {"streams": [{"model": "digits-cnn"}], "npu": "faws-gpu", "requests": 1}
    retired = npusim.run(study, {"streams.0.protections": ["retire"]})
    assert retired.summary["makespan_s"] == npusim.run(study).summary["makespan_s"]


def test_spares_make_it_free(run):
    assert run({}, spare_cols=1) == run({}, spare_rows=1) == (2 * 64 + 10, 0)
    assert run({}, [(0, 0), (0, 1), (3, 2)], spare_rows=1, spare_cols=1) == (2 * 64 + 10, 0)
    assert run({"above": 0}, [(0, 0), (1, 1), (2, 2)], spare_cols=1) == (4 * 64 + 8, 0)


@pytest.mark.parametrize(
    ("retire", "cause"), [({"cols": 4}, "would leave none"), ({"above": 0}, "every column")]
)
def test_something_must_be_left(run, retire, cause):
    with pytest.raises(InputError, match=cause):
        run(retire, [(0, col) for col in range(4)])
