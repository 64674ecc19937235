"""Small layers on small arrays, with every feature that a placement has."""

import numpy as np

from npusim.compiler.placement import place
from npusim.compiler.plan import Target
from npusim.compiler.region import Seating
from npusim.hardware.presets import resolve_npu
from npusim.networks.layer import Layer


def random_case(seed, faults, dataflow=None, formats=None):
    """A layer, its placement and the target."""
    random = np.random.default_rng(seed)

    def up_to(most):
        return int(random.integers(1, most + 1))

    array = {
        "units": up_to(4),
        "rows": up_to(6),
        "cols": up_to(6),
        "dataflow": dataflow or str(random.choice(["ws", "is", "os"])),
        "split": str(random.choice(["auto", "m", "tiles"])),
        "depth": up_to(3),
    }
    npu = resolve_npu(
        {"base": "tpu-v3", "array": array, "faults": faults, "formats": formats or {}}
    )
    most = random.choice([3, 9], p=[0.3, 0.7])
    layer = Layer("x", "attention", up_to(most), up_to(most), up_to(2 * most), up_to(3))
    placement = place(layer, npu.array, npu.formats)
    if random.random() < 0.5:
        placement = placement.shifted(up_to(3), up_to(3), up_to(3))
    if random.random() < 0.5 and placement.groups_per_fold == 1 and array["dataflow"] != "is":
        slots = random.permutation(placement.col_folds * array["cols"])[: layer.n]
        if slots.max() >= (placement.col_folds - 1) * array["cols"]:
            units = random.permutation(placement.folds) % placement.team_units
            placement = placement.seated(Seating(tuple(slots.tolist()), tuple(units.tolist())))
    return layer, placement, Target(npu, seed=seed)
