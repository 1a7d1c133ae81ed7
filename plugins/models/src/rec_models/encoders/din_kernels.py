"""DIN's attention with two ReLU layers, for training on a CPU. Importing this compiles or loads the kernels.

With a row's query fixed, the first layer is one small matrix, `of_item + of_product * query`. A row's items
pass through all layers while they are in the cache, and the backward pass computes the layers again.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from rec.nn import Jagged
from rec_models.encoders.small_products import add_product, set_product

_ROWS_AT_A_TIME = 128
"""Each such part sums its own gradients, so that no result depends on the number of threads."""


class Attend(torch.autograd.Function):
    """[rows, width]: each row's items, weighted by the softmax of their scores.

    After `lengths` come the items, the queries, the queries' shares of the first layer, and the layers:
    `of_item`, `of_product`, the second layer's weight and bias, and the last one's weight. All are matrices.
    """

    @staticmethod
    def forward(context: Any, lengths: Tensor, *inputs: Tensor) -> Tensor:
        items, queries = inputs[:2]
        weights, outputs = items.new_empty(len(items), 1), queries.new_zeros(queries.shape)
        _run(_forward, lengths, inputs, lambda part: _arrays(weights, outputs))
        context.save_for_backward(lengths, weights, *inputs)
        return outputs

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        lengths, weights, *inputs = context.saved_tensors
        if torch.is_grad_enabled():  # A second derivative, which the kernels lack.
            return None, *torch.func.vjp(lambda *each: _attend(lengths, *each), *inputs)[1](gradient)
        parts = -(-len(lengths) // _ROWS_AT_A_TIME)
        of_rows = [each.new_empty(each.shape) for each in inputs[:3]]
        of_layers = [each.new_zeros(parts, *each.shape) for each in inputs[3:]]
        shared, own = _arrays(weights, gradient, *of_rows), _arrays(*of_layers)
        _run(_backward, lengths, inputs, lambda part: (*shared, *(each[part] for each in own)))
        return None, *of_rows, *(each.sum(0) for each in of_layers)


def _attend(lengths: Tensor, *inputs: Tensor) -> Tensor:
    """What the kernels compute."""
    items, queries, shares, of_item, of_product, second, bias, last = inputs
    history = Jagged(items, lengths)
    hidden = history.spread(shares) + items @ of_item.T + (items * history.spread(queries)) @ of_product.T
    scores = (hidden.relu() @ second.T + bias).relu() @ last[0]
    return history.sum(history.softmax(scores))


def _arrays(*tensors: Tensor) -> tuple[Any, ...]:
    return tuple(each.detach().contiguous().numpy() for each in tensors)


def _run(kernel: Any, lengths: Tensor, inputs: Any, others: Callable[[int], tuple[Any, ...]]) -> None:
    """Call a kernel for each part of the rows, on as many threads as torch uses."""
    bounds = np.append(0, lengths.numpy().cumsum(dtype=np.int64))
    given = _arrays(*inputs)
    turned = _arrays(*(each.T for each in inputs[3:6]))

    starts = iter(range(0, len(lengths), _ROWS_AT_A_TIME))

    def work() -> None:
        for start in starts:  # Each thread takes the next part when it is free.
            stop = min(start + _ROWS_AT_A_TIME, len(lengths))
            kernel(start, stop, bounds, given, turned, others(start // _ROWS_AT_A_TIME))

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        helpers = [threads.submit(work) for _ in range(torch.get_num_threads() - 1)]
        work()
    for helper in helpers:
        helper.result()


def _kernel(others: int) -> Callable[[Any], Any]:
    """Compiles a function of a range of rows, their bounds among the items, and three tuples of matrices."""
    matrices = [numba.types.UniTuple(numba.float32[:, ::1], count) for count in (8, 3, others)]
    signature = numba.void(numba.int64, numba.int64, numba.int64[::1], *matrices)

    def compile(function: Any) -> Any:
        try:
            return numba.njit([signature], nogil=True, cache=True)(function)
        except RuntimeError:  # There is no writable folder for the cache.
            return numba.njit([signature], nogil=True)(function)

    return compile


# Without `_nrt=False`, each call would count references to its arrays. So none may return an array.
_helper: Callable[[Any], Any] = numba.njit(_nrt=False, error_model="numpy")  # type: ignore[call-overload]


@numba.njit
def _matrix(rows: int, columns: int) -> Any:
    """Memory that starts on a cache line, since vectors that straddle two load at half the speed."""
    memory = np.empty(rows * columns + 16, np.float32)
    start = -(np.int64(memory.ctypes.data) // 4) % 16
    return memory[start : start + rows * columns].reshape(rows, columns)


@numba.njit
def _room(bounds: Any, given: Any) -> Any:
    """Room for one row's first layer and for its items' hidden units, and a column of ones."""
    (units, width), longest = given[3].shape, 1
    for row in range(len(bounds) - 1):
        longest = max(longest, bounds[row + 1] - bounds[row])
    ones = _matrix(max(longest, units), 1)
    for index in range(len(ones)):
        ones[index, 0] = 1
    return _matrix(width, units), _matrix(longest, units), _matrix(longest, len(given[5])), ones


@_helper
def _multiply_add(out: Any, base: Any, left: Any, right: Any) -> None:
    for at in range(out.size):
        out.flat[at] = base.flat[at] + left.flat[at] * right.flat[at]


@_helper
def _add_multiple(out: Any, left: Any, right: Any) -> None:
    for at in range(out.size):
        out.flat[at] += left.flat[at] * right.flat[at]


@_helper
def _relu(values: Any) -> None:
    for at in range(values.size):
        values.flat[at] = np.float32(0) if values.flat[at] < 0 else values.flat[at]


@_helper
def _relu_backward(gradient: Any, outputs: Any) -> None:
    for at in range(gradient.size):
        gradient.flat[at] = np.float32(0) if outputs.flat[at] <= 0 else gradient.flat[at]


@_helper
def _softmax(scores: Any) -> None:
    peak, total = np.float32(-np.inf), 0.0
    for at in range(len(scores)):
        peak = max(peak, scores[at, 0])
    for at in range(len(scores)):
        scores[at, 0] = np.exp(scores[at, 0] - peak)
        total += scores[at, 0]
    for at in range(len(scores)):
        scores[at, 0] *= 1 / total


@_helper
def _softmax_backward(gradient: Any, weights: Any) -> None:
    mean = 0.0
    for at in range(len(weights)):
        mean += gradient[at, 0] * weights[at, 0]
    for at in range(len(weights)):
        gradient[at, 0] = weights[at, 0] * (gradient[at, 0] - mean)


@_helper
def _hidden_units(row: int, items: Any, given: Any, turned: Any, room: Any) -> None:
    """Put the outputs of both layers for a row's items into `room`."""
    (of_item, of_product, second), count = turned, len(items)
    layer, lower, upper, ones = room[0], room[1][:count], room[2][:count], room[3][:count]
    for index in range(len(layer)):
        number = given[1][row, index]
        for unit in range(layer.shape[1]):
            layer[index, unit] = of_item[index, unit] + of_product[index, unit] * number
    set_product(lower, ones, given[2][row : row + 1])
    add_product(lower, items, layer)
    _relu(lower)
    set_product(upper, ones, given[6])
    add_product(upper, lower, second)
    _relu(upper)


@_kernel(others=2)
def _forward(start: int, stop: int, bounds: Any, given: Any, turned: Any, others: Any) -> None:
    room, (all_weights, outputs) = _room(bounds[start : stop + 1], given), others
    for row in range(start, stop):
        items, weights = given[0][bounds[row] : bounds[row + 1]], all_weights[bounds[row] : bounds[row + 1]]
        _hidden_units(row, items, given, turned, room)
        set_product(weights, room[2][: len(items)], given[7].T)
        _softmax(weights)
        set_product(outputs[row : row + 1], weights.T, items)


@_kernel(others=10)
def _backward(start: int, stop: int, bounds: Any, given: Any, turned: Any, others: Any) -> None:
    """A name that starts with `by_` is the gradient of what it names."""
    all_items, queries, _, of_item, of_product, second, _, last = given
    all_weights, by_outputs, by_all_items, by_queries, by_shares = others[:5]
    by_of_item, by_of_product, by_second, by_bias, by_last = others[5:]
    room, spare = _room(bounds[start : stop + 1], given), _room(bounds[start : stop + 1], given)
    (units, width), ones = of_item.shape, room[3]
    layer, by_layer, repeated = _matrix(units, width), _matrix(units, width), _matrix(units, width)
    for row in range(start, stop):
        own, here, count = (
            slice(bounds[row], bounds[row + 1]),
            slice(row, row + 1),
            bounds[row + 1] - bounds[row],
        )
        items, weights, by_items = all_items[own], all_weights[own], by_all_items[own]
        by_lower, by_upper, by_scores = spare[1][:count], spare[2][:count], spare[3][:count]
        lower, upper = room[1][:count], room[2][:count]
        _hidden_units(row, items, given, turned, room)

        set_product(by_scores, items, by_outputs[here].T)
        _softmax_backward(by_scores, weights)
        add_product(by_last, by_scores.T, upper)

        set_product(by_upper, by_scores, last)
        _relu_backward(by_upper, upper)
        add_product(by_bias, ones[:count].T, by_upper)
        add_product(by_second, by_upper.T, lower)

        set_product(by_lower, by_upper, second)
        _relu_backward(by_lower, lower)
        set_product(by_shares[here], ones[:count].T, by_lower)
        set_product(by_layer, by_lower.T, items)

        set_product(repeated, ones[:units], queries[here])
        _multiply_add(layer, of_item, of_product, repeated)
        set_product(by_items, weights, by_outputs[here])
        add_product(by_items, by_lower, layer)

        _add_multiple(by_of_product, by_layer, repeated)
        for at in range(by_layer.size):
            by_of_item.flat[at] += by_layer.flat[at]
        for at in range(by_layer.size):
            by_layer.flat[at] *= of_product.flat[at]
        set_product(by_queries[here], ones[:units].T, by_layer)
