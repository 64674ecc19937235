"""Rows of a CSV file, as layers."""

from collections import Counter
from collections.abc import Sequence

from npusim.base.numerals import is_number
from npusim.base.tables import Columns
from npusim.hardware.formats import parse_sparsity
from npusim.networks.layer import Layer


def distinct(names: Sequence[str]) -> list[str]:
    """A name's second use becomes `name#2`, and a missing name the row's number."""
    names = [name or str(row) for row, name in enumerate(names, 1)]
    taken = set(names)
    if len(taken) == len(names):
        return names
    uses: Counter[str] = Counter()
    for row, name in enumerate(names):
        uses[name] += 1
        if uses[name] > 1:
            while f"{name}#{uses[name]}" in taken:
                uses[name] += 1
            names[row] = f"{name}#{uses[name]}"
    return names


def previous(row: int) -> tuple[int, ...]:
    return (row - 1,) if row else ()


def with_sparsity(layers: list[Layer], table: Columns, rows: Sequence[int]) -> list[Layer]:
    """Each layer takes its row's N:M ratio, which only an NPU that `follows_sparsity` uses."""
    texts = table.texts("sparsity")
    for at, row in enumerate(rows):
        if (
            ":" not in texts[row]
            and is_number(texts[row].rstrip(" %"))
            and texts[row].strip("0.,% ")
        ):
            raise table.blame("sparsity")(row, "is no N:M ratio, such as 2:4")
        if ":" in texts[row] and layers[at].kind != "attention":
            try:
                layers[at] = layers[at]._replace(sparsity=parse_sparsity(texts[row]))
            except ValueError as error:
                raise table.error(row, "sparsity", str(error)) from None
    return layers


def product_layer(
    name: str,
    sizes: Sequence[int],
    input_elements: int,
    inputs: tuple[int, ...],
    **fields: object,
) -> Layer:
    """`sizes` is m, n, k and groups. A row has no bias, and its input is the size that it says."""
    m, n, k, groups = sizes
    weights = 0 if fields["kind"] == "attention" else groups * k * n
    return Layer(
        name,
        m=m,
        n=n,
        k=k,
        groups=groups,
        parameters=weights,
        weight_elements=weights,
        inputs=inputs,
        input_elements=input_elements if inputs else 0,
        external_elements=0 if inputs else input_elements,
        output_elements=groups * m * n,
        **fields,  # type: ignore[arg-type]
    )
