"""Operators that ONNX and PyTorch both have, and that are more than one entry of the table."""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

from npusim.base.errors import InputError, check_limit
from npusim.base.units import to_ps
from npusim.networks.graph.builder import Builder, Shape, Tensor
from npusim.networks.layer import Layer
from npusim.networks.operators import vector_layer

MAX_RECURRENT_STEPS = 100_000

Axes = Sequence[Hashable]


def matmul_axes(left_rank: int, right_rank: int) -> tuple[Axes, Axes, Axes]:
    """Of both operands and the result, with NumPy's rules for vectors and for broadcasting."""
    rows, columns = ["m"][: left_rank - 1], ["n"][: right_rank - 1]
    left, right = _stack(left_rank - 2), _stack(right_rank - 2)
    return (
        [*left, *rows, "k"],
        [*right, "k", *columns],
        [*max(left, right, key=len), *rows, *columns],
    )


def matmul(net: Builder, name: str, left: Tensor, right: Tensor) -> Tensor:
    own, other, result = matmul_axes(len(left.shape), len(right.shape))
    return _contract(net, name, (left, own), (right, other), result)


def einsum_axes(equation: str, ranks: Sequence[int]) -> tuple[list[Axes], list[Axes]]:
    """Each operand's, and each result's as they are multiplied from left to right."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    axes: list[Axes] = [_axes(*pair) for pair in zip(terms.split(","), ranks, strict=True)]
    stack = max(sum(isinstance(axis, int) for axis in each) for each in axes)
    if not arrow:
        result = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    wanted, results = _axes(result, stack + len(result) - 3), axes[:1]
    for place in range(1, len(axes) - 1):
        needed = {*wanted, *(axis for later in axes[place + 1 :] for axis in later)}
        results.append([x for x in dict.fromkeys([*results[-1], *axes[place]]) if x in needed])
    return axes, [*results[1:], wanted]


def einsum(net: Builder, name: str, equation: str, operands: Sequence[Tensor]) -> Tensor:
    axes, results = einsum_axes(equation, [len(each.shape) for each in operands])
    value, have = operands[0], axes[0]
    if len(operands) == 1:
        shape = tuple(value.shape[have.index(axis)] for axis in results[0])
        sums = set(have) - set(results[0])
        return net.apply("reduce", name, value, shape=shape) if sums else net.view(shape, value)
    for operand, own, result in zip(operands[1:], axes[1:], results, strict=True):
        value, have = _contract(net, name, (value, have), (operand, own), result), result
    return value


def _stack(rank: int) -> list[Hashable]:
    """Axes that broadcast line up from the right."""
    return list(range(rank, 0, -1))


def _axes(term: str, rank: int) -> list[Hashable]:
    before, dots, after = term.partition("...")
    return [*before, *(_stack(rank - len(before) - len(after)) if dots else []), *after]


def _contract(
    net: Builder, name: str, left: tuple[Tensor, Axes], right: tuple[Tensor, Axes], result: Axes
) -> Tensor:
    left, right = (
        _summed(net, name, left, {*right[1], *result}),
        _summed(net, name, right, {*left[1], *result}),
    )
    a, b = (
        {axis: size for axis, size in zip(axes, x.shape, strict=True) if size != 1}
        for x, axes in (left, right)
    )
    if any(a[axis] != b[axis] for axis in a.keys() & b.keys()):
        raise InputError(f"shapes {left[0].shape} and {right[0].shape} can't be multiplied")
    sizes = a | b
    shape = tuple(sizes.get(axis, 1) for axis in result)
    if set(result) >= {*left[1], *right[1]}:
        return net.apply("multiply", name, left[0], right[0], shape=shape)
    m = prod(size for axis, size in a.items() if axis not in b and axis in result)
    n = prod(size for axis, size in b.items() if axis not in a and axis in result)
    k = prod(size for axis, size in sizes.items() if axis not in result)
    groups = prod(size for axis, size in a.items() if axis in b and axis in result)
    return net.product(name, left[0], right[0], shape, (m, n, k, groups))


def _summed(
    net: Builder, name: str, operand: tuple[Tensor, Axes], needed: set[Hashable]
) -> tuple[Tensor, Axes]:
    """An axis that only this operand has, and the result hasn't, is summed before the product."""
    x, axes = operand
    kept = [(axis, size) for axis, size in zip(axes, x.shape, strict=True) if axis in needed]
    if len(kept) == len(axes):
        return operand
    shape = tuple(size for _, size in kept)
    x = (
        net.view(shape, x)
        if prod(shape) == x.elements
        else net.apply("reduce", name, x, shape=shape)
    )
    return x, [axis for axis, _ in kept]


def distances(net: Builder, name: str, left: Tensor, right: Tensor, power: float) -> Tensor:
    """Between every two rows. Euclidean ones come from the rows' products and their norms."""
    right = right._replace(shape=(*right.shape[:-2], right.shape[-1], right.shape[-2]))
    if power != 2:
        shape = (*max(left.shape[:-2], right.shape[:-2], key=prod), left.shape[-2], right.shape[-1])
        terms = prod(shape) * left.shape[-1]
        return vector_work(net, name, "distance", terms, [left, right], shape)
    products = matmul(net, name, left, right)
    norms = [
        net.apply("norm", f"{name}.norms", x, shape=(x.elements // left.shape[-1],))
        for x in (left, right)
    ]
    return net.apply("distance", f"{name}.roots", products, *norms)


def vector_work(
    net: Builder, name: str, operator: str, elements: int, inputs: Sequence[Tensor], shape: Shape
) -> Tensor:
    """An operator whose work isn't that of its tensors' elements."""
    if not any(each.sources for each in inputs):
        return net.view(shape, *inputs)
    return net.add(vector_layer(name, operator, elements), shape, inputs, operator)


def fourier(net: Builder, name: str, x: Tensor, points: int, length: int, shape: Shape) -> Tensor:
    """Fast transforms of `length` points each, and of `points` in all."""
    return vector_work(net, name, "fourier", points * _halvings(length), [x], shape)


def _halvings(length: int) -> int:
    return max(1, (length - 1).bit_length())


def biased(net: Builder, name: str, x: Tensor, *biases: Tensor | None) -> Tensor:
    for bias in biases:
        x = x if bias is None else net.apply("add", name, x, bias)
    return x


def attention(
    net: Builder,
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *masks: Tensor | None,
    causal: bool = False,
) -> Tensor:
    """Each is (..., heads, tokens, width). Query heads that share a key head share its GEMM."""
    heads, groups = max(prod(q.shape[:-2]), prod(k.shape[:-2])), prod(k.shape[:-2])
    rows, columns = heads // groups * q.shape[-2], k.shape[-2]
    sizes = (rows, columns, q.shape[-1], groups)
    was_causal, net.causal = net.causal, (causal or net.causal) and q.shape[-2] == columns
    scores = net.product(f"{name}.scores", q, k, (groups, rows, columns), sizes, "scores")
    net.causal = was_causal
    odds = net.apply("softmax", f"{name}.softmax", biased(net, f"{name}.softmax", scores, *masks))
    shape = (*max(q.shape[:-2], k.shape[:-2], key=prod), q.shape[-2], v.shape[-1])
    sizes = (rows, v.shape[-1], columns, groups)
    return net.product(f"{name}.context", odds, v, shape, sizes, "context")


class Cell(NamedTuple):
    """One direction of one recurrent layer. Its matrices are (outputs, inputs)."""

    operator: str
    input_weights: Tensor
    state_weights: Tensor
    biases: Sequence[Tensor] = ()
    projection: Tensor | None = None


_GATES = {"rnn_cell": 1, "gru_cell": 3, "lstm_cell": 4}


def recur(
    net: Builder, name: str, cell: Cell, x: Tensor, steps: int, start: Sequence[Tensor]
) -> list[Tensor]:
    """The state after each step. The input's product is one GEMM; the state's is one a step."""
    check_limit("recurrent steps", steps, MAX_RECURRENT_STEPS)
    (gates, depth), width = cell.input_weights.shape, cell.state_weights.shape[1]
    rows = x.elements // depth // steps
    sizes = (rows * steps, gates, depth, 1)
    fed = net.product(f"{name}.input", x, cell.input_weights, (rows * steps, gates), sizes)
    fed = net.view((rows, gates), biased(net, name, fed, *cell.biases))
    # The first state is tied to the input so that it grows with the batch, even if it is zeros.
    states = [net.view((rows, width), fed, *(each for each in start if each.sources))]
    for step in range(steps):
        y = _step_product(net, f"{name}.state.{step}", states[-1], cell.state_weights)
        y = net.apply("add", name, y, fed)
        hidden = net.view((rows, gates // _GATES[cell.operator]), y)
        y = net.apply(cell.operator, f"{name}.cell.{step}", hidden, states[-1])
        if cell.projection is not None:
            y = _step_product(net, f"{name}.projection.{step}", y, cell.projection)
        states.append(y)
    return states[1:]


def _step_product(net: Builder, name: str, state: Tensor, weights: Tensor) -> Tensor:
    (n, k), m = weights.shape, state.shape[0]
    return net.product(name, state, weights, (m, n), (m, n, k, 1))


def gather(net: Builder, name: str, data: Tensor, indices: Tensor, shape: Shape) -> Tensor:
    """From stored weights it is an embedding; at fixed places in an activation, a slice."""
    if data.stored and not data.sources:
        return net.lookup(name, data, indices, shape)
    if not indices.sources:
        return net.view(shape, data)
    return net.apply("copy", name, data, indices, shape=shape)


def sort(net: Builder, name: str, x: Tensor, length: int, shape: Shape) -> Tensor:
    return net.apply("sort", name, x, shape=shape, times=_halvings(length))


def timed(
    net: Builder, name: str, seconds: float, inputs: Sequence[Tensor], shapes: Sequence[Shape]
) -> list[Tensor]:
    """An operator that takes a given time on the vector engine. One of no time is a view."""
    whole = (sum(map(prod, shapes)),)
    layer = Layer(name, "vector", given_ps=to_ps(seconds))
    result = net.add(layer, whole, inputs) if layer.given_ps else net.view(whole, *inputs)
    return [net.view(shape, result) for shape in shapes]


def unknown_cost(operator: str, kind: str) -> InputError:
    return InputError(
        f"the cost of operator {operator!r} is unknown; give its time for one request, as in "
        f"reader: {{kind: {kind}, times: {{{operator}: 5 us}}}}"
    )


def compiled_by(compiler: str) -> InputError:
    return InputError(
        f"{compiler} has compiled this file, which hides its layers; give the original model, "
        "from before that step"
    )
