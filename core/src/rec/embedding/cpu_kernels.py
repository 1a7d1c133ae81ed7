"""The loops that look up and update whole tables on a CPU.

Every sum is taken in the order of the batch by one thread, so no result depends on the number of threads.
Arrays are flat. The ids of bag `b` are `ids[bounds[b] : bounds[b + 1]]`, and an empty `scales` means ones.
"""

import numpy as np

from rec.columns.jit import Floats, FloatsOut, Ints, IntsOut, Kernel, inlined, prefetch

SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM = range(4)

_AHEAD = 16
"""How many rows ahead memory is asked for. Most rows of a large table are in no cache."""
_LINE = 16
"""The numbers in a cache line."""
_TILE = 64
"""The rows of a batch that are filled together, few enough to stay in the cache."""


@inlined
def _fetch(array: Floats, start: int, size: int) -> None:
    for at in range(start, start + size, _LINE):
        prefetch(array, at)
    prefetch(array, start + size - 1)


@inlined
def _add(target: FloatsOut, at: int, source: Floats, start: int, size: int, scale: np.float32) -> None:
    # An unsigned index needs no test for counting from the end, which would keep the loop from vectors.
    for column in range(size):
        target[np.uint64(at + column)] += source[np.uint64(start + column)] * scale


@inlined
def _put(target: FloatsOut, at: int, source: Floats, start: int, size: int, scale: np.float32) -> None:
    for column in range(size):
        target[np.uint64(at + column)] = source[np.uint64(start + column)] * scale


@inlined
def _clear(target: FloatsOut, at: int, size: int) -> None:
    for column in range(size):
        target[np.uint64(at + column)] = 0


@Kernel
def gather(
    weights: Floats,
    tables: Ints,
    ids: Ints,
    bounds: Ints,
    scales: Floats,
    dim: int,
    outputs: int,
    start: int,
    stop: int,
    vectors: FloatsOut,
    first_order: FloatsOut,
) -> int:
    """Sum the bags of the batch's rows from `start` to `stop`, which `bounds` lists feature by feature.

    For each feature, `tables` has where its table begins in `weights`, its rows and its width. `vectors` is
    [rows, features, dim] and `first_order` is [rows, features, outputs]. The result is -1, or else a feature
    that has an id outside its table.
    """
    features = len(tables) // 3
    rows = (len(bounds) - 1) // features
    for tile in range(start, stop, _TILE):
        end = min(tile + _TILE, stop)
        _clear(vectors, tile * features * dim, (end - tile) * features * dim)
        _clear(first_order, tile * features * outputs, (end - tile) * features * outputs)
        for feature in range(features):
            table, size, width = tables[3 * feature], tables[3 * feature + 1], tables[3 * feature + 2]
            last = bounds[(feature + 1) * rows] - 1
            for row in range(tile, end):
                bag, cell = feature * rows + row, row * features + feature
                for index in range(bounds[bag], bounds[bag + 1]):
                    if not 0 <= ids[index] < size:
                        return feature
                    _fetch(weights, table + ids[min(index + _AHEAD, last)] * width, dim + outputs)
                    at, scale = table + ids[index] * width, scales[index] if len(scales) else np.float32(1)
                    _add(vectors, cell * dim, weights, at, dim, scale)
                    _add(first_order, cell * outputs, weights, at + dim, outputs, scale)
    return -1


@Kernel
def gather_feature(
    weights: Floats,
    width: int,
    ids: Ints,
    bounds: Ints,
    scales: Floats,
    feature: int,
    features: int,
    dim: int,
    outputs: int,
    vectors: FloatsOut,
    first_order: FloatsOut,
) -> bool:
    """Fill one feature's part of what `gather` gives, from a table that lies apart, as an export's do.

    The result says whether all the ids were inside the table.
    """
    size, last = len(weights) // width, len(ids) - 1
    for row in range(len(bounds) - 1):
        cell = row * features + feature
        if bounds[row] == bounds[row + 1]:
            _clear(vectors, cell * dim, dim)
            _clear(first_order, cell * outputs, outputs)
        for index in range(bounds[row], bounds[row + 1]):
            if not 0 <= ids[index] < size:
                return False
            _fetch(weights, ids[min(index + _AHEAD, last)] * width, dim + outputs)
            at, scale = ids[index] * width, scales[index] if len(scales) else np.float32(1)
            if index == bounds[row]:  # Most bags hold one id, which then takes one pass.
                _put(vectors, cell * dim, weights, at, dim, scale)
                _put(first_order, cell * outputs, weights, at + dim, outputs, scale)
            else:
                _add(vectors, cell * dim, weights, at, dim, scale)
                _add(first_order, cell * outputs, weights, at + dim, outputs, scale)
    return True


@Kernel
def sum_gradients(
    ids: Ints,
    bounds: Ints,
    scales: Floats,
    vectors: Floats,
    first_order: Floats,
    feature: int,
    features: int,
    dim: int,
    outputs: int,
    slots: IntsOut,
    count: int,
    distinct: IntsOut,
    sums: FloatsOut,
) -> int:
    """Add one feature's share of the gradients of what `gather` gave to the sums of its table's rows.

    The first `count` of `distinct` are the ids seen so far, and the result is their new count. `slots` is a
    hash table of their places, or -1. Its size is a power of two, and more than there can be ids.
    """
    width, mask, rows = len(sums) // len(distinct), len(slots) - 1, len(bounds) - 1
    for row in range(rows):
        cell = row * features + feature
        _fetch(vectors, (cell + _AHEAD * features) * dim, dim)
        for index in range(bounds[row], bounds[row + 1]):
            slot = (ids[index] * 0x2545F4914F6CDD1D >> 32) & mask
            while slots[slot] >= 0 and distinct[slots[slot]] != ids[index]:
                slot = (slot + 1) & mask
            if slots[slot] < 0:
                slots[slot], distinct[count] = count, ids[index]
                _clear(sums, count * width, width)
                count += 1
            at, scale = slots[slot] * width, scales[index] if len(scales) else np.float32(1)
            _add(sums, at, vectors, cell * dim, dim, scale)
            _add(sums, at + dim, first_order, cell * outputs, outputs, scale)
    return count


@Kernel
def update(
    rule: int,
    options: Floats,
    rows: Ints,
    gradients: FloatsOut,
    width: int,
    weights: FloatsOut,
    first: FloatsOut,
    second: FloatsOut,
) -> None:
    """Take one step on these distinct rows of a table, as FBGEMM's kernel for the same rule does.

    `first` and `second` are the rule's states, where it has them. The last four options are Adam's: the share
    of each moment that a gradient takes, and the factor that corrects each moment's bias.
    """
    rate, eps, decay = options[0], options[1], options[2]
    share1, share2, correction1, correction2 = options[3], options[4], options[5], options[6]
    for index in range(len(rows)):
        row, ahead = rows[index], rows[min(index + _AHEAD, len(rows) - 1)]
        _fetch(weights, ahead * width, width)
        at, own = row * width, index * width
        if decay and rule != ADAM:
            _add(gradients, own, weights, at, width, decay)
        if rule == SGD:
            _add(weights, at, gradients, own, width, -rate)
        elif rule == ROWWISE_ADAGRAD:
            prefetch(first, ahead)
            squares = np.float32(0)
            for column in range(width):
                squares += gradients[own + column] * gradients[own + column]
            first[row] += squares / np.float32(width)
            _add(weights, at, gradients, own, width, -np.divide(rate, np.sqrt(first[row]) + eps))
        elif rule == ADAGRAD:
            _fetch(first, ahead * width, width)
            for column in range(width):
                cell, gradient = np.uint64(at + column), gradients[np.uint64(own + column)]
                first[cell] += gradient * gradient
                weights[cell] -= np.divide(rate * gradient, np.sqrt(first[cell]) + eps)
        else:
            _fetch(first, ahead * width, width)
            _fetch(second, ahead * width, width)
            for column in range(width):
                cell, gradient = np.uint64(at + column), gradients[np.uint64(own + column)]
                mean = first[cell] + share1 * (gradient - first[cell])
                square = second[cell] + share2 * (gradient * gradient - second[cell])
                first[cell], second[cell] = mean, square
                step = np.divide(mean * correction1, np.sqrt(square * correction2) + eps)
                weights[cell] -= rate * (step + decay * weights[cell])
