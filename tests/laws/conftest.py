"""Laws that need no formula of npusim's. Each file holds one, on what `npusim.run` returns."""

from functools import cache
from itertools import count

import pytest
from mixed_studies import mix, write_networks

import npusim


@pytest.fixture(scope="session")
def networks(tmp_path_factory):
    return write_networks(tmp_path_factory.mktemp("networks"))


@pytest.fixture(scope="session")
def mixed_run(networks):
    """A seed's study and its result, which the laws share. A refusal fails them all."""

    @cache
    def run(seed):
        study = mix(seed, networks).study()
        return study, npusim.run(study)

    return run


@pytest.fixture
def layers_file(tmp_path):
    """Writes rows of GEMMs, or of other columns, and gives the path."""
    numbers = count()

    def write(rows, columns="m,n,k"):
        lines = [f"l{at},{','.join(map(str, row))}\n" for at, row in enumerate(rows)]
        (path := tmp_path / f"layers{next(numbers)}.csv").write_text(
            f"name,{columns}\n{''.join(lines)}"
        )
        return str(path)

    return write


@pytest.fixture
def convolutions(tmp_path):
    """Writes an ONNX chain of 3 × 3 convolutions that keep their size, and gives the path."""
    onnx = pytest.importorskip("onnx")
    numbers = count()

    def write(height, width, channels, layers=1, groups=1):
        tensor, options = f"float[1, {channels}, {height}, {width}]", f"group = {groups}"
        nodes = [
            f"x{at + 1} = Conv<pads = [1, 1, 1, 1], {options}>(x{at}, w{at})"
            for at in range(layers)
        ]
        model = onnx.parser.parse_model(
            '<ir_version: 10, opset_import: ["": 21]>'
            f"graph ({tensor} x0) => ({tensor} x{layers}) {{ {' '.join(nodes)} }}"
        )
        shape = (channels, channels // groups, 3, 3)
        for at in range(layers):
            ones = [1.0] * (9 * channels * channels // groups)
            model.graph.initializer.append(
                onnx.helper.make_tensor(f"w{at}", onnx.TensorProto.FLOAT, shape, ones)
            )
        onnx.save(model, path := tmp_path / f"convolutions{next(numbers)}.onnx")
        return str(path)

    return write
