"""The Triton kernels. Importing this module imports Triton.

A *matrix* is a batch of them, passed as ``(pointer, batch strides, row stride, step)``. Its columns are adjacent, its
strides count steps of elements, and a stride of zero broadcasts. Every index is widened to 64 bits before it meets a
stride, and every product accumulates in float32.

Triton builds a kernel anew for each integer argument that is 1, is a multiple of 16, or needs 64 bits. So lengths and
strides come ``disguised``, and the binary that passed its check serves every call of its form.
"""

# Triton reads annotations as types of its own.
# ruff: noqa: ANN001, ANN202
# mypy: ignore-errors

import triton
import triton.language as tl

from shardtensor._rules.random import SPLIT_MIX

_DISGUISE = tl.constexpr(2**62)
_INCREMENT, _MIX_1, _MIX_2 = map(tl.constexpr, SPLIT_MIX)


def disguised(*numbers: int) -> tuple[int, ...]:
    """Each as an odd number of 63 bits."""
    return tuple(_DISGUISE.value + 2 * number + 1 for number in numbers)


@triton.jit
def _number(disguise):
    return (disguise - _DISGUISE) >> 1


@triton.jit
def _length(disguise):
    return _number(disguise).to(tl.int32)


@triton.jit
def _position(index, sizes):
    """The index along each batch dim."""
    at = ()
    for dim in tl.static_range(len(sizes)):
        size = _number(sizes[len(sizes) - 1 - dim])
        at = (index % size,) + at
        index = index // size
    return at


@triton.jit
def _span(block, length, BLOCK: tl.constexpr):
    """A block of indices, which of them exist, and how many do in all."""
    indices = block * BLOCK + tl.arange(0, BLOCK).to(tl.int64)
    return indices, indices < length, length


@triton.jit
def _pointers(matrix, at, rows, columns):
    steps = rows[0] * _number(matrix[2])
    for dim in tl.static_range(len(at)):
        steps += at[dim] * _number(matrix[1][dim])
    return matrix[0] + (steps * matrix[3])[:, None] + columns[0][None, :]


@triton.jit
def _load(matrix, at, rows, columns):
    return tl.load(_pointers(matrix, at, rows, columns), rows[1][:, None] & columns[1][None, :], other=0)


@triton.jit
def _store(matrix, at, rows, columns, values):
    tl.store(_pointers(matrix, at, rows, columns), values, rows[1][:, None] & columns[1][None, :])


@triton.jit
def _load_term(term, at, rows, keys):
    """Of a bias or a mask, which is a matrix and whether it has rows and keys. Its rows are padded to whole steps."""
    down, across = _span(0, 1, 1), _span(0, 1, 1)
    if term[1]:
        down = rows
    if term[2]:
        across = keys[0], keys[0] < tl.cdiv(keys[2], term[0][3]) * term[0][3]
    return _load(term[0], at, down, across)


@triton.jit
def _logits(q, k, terms, at, rows, keys, HIDES: tl.constexpr, LOGITS: tl.constexpr, PRECISION: tl.constexpr):
    """A block of logits, and which of them depend on the queries and keys."""
    # The scale, the biases, the masks and the fill. Unpacking them would turn their constants into values.
    logits = tl.dot(q, tl.trans(k), input_precision=PRECISION) * terms[0]
    for place in tl.static_range(len(terms[1])):
        logits = (logits + _load_term(terms[1][place], at, rows, keys).to(tl.float32)).to(LOGITS).to(tl.float32)
    exists = rows[1][:, None] & keys[1][None, :]
    is_free = exists
    for place in tl.static_range(len(terms[2])):
        is_free = is_free & (_load_term(terms[2][place], at, rows, keys) != HIDES)
        logits = tl.where(is_free, logits, terms[3]).to(LOGITS).to(tl.float32)
    return tl.where(exists, logits, float("-inf")), is_free


@triton.jit
def attention_forward(
    queries,
    keys,
    values,
    terms,
    results,
    statistics,
    sizes,
    lengths,
    IS_SAFE: tl.constexpr,
    IS_PARTIAL: tl.constexpr,
    HIDES: tl.constexpr,
    LOGITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One block of queries against all keys, with a running softmax."""
    program, count = tl.program_id(0).to(tl.int64), tl.cdiv(_length(lengths[0]), BLOCK)
    at, rows = _position(program // count, sizes), _span(program % count, _length(lengths[0]), BLOCK)
    key_channels, value_channels = _span(0, KEY_WIDTH, WIDTH), _span(0, VALUE_WIDTH, WIDTH)
    q = _load(queries, at, rows, key_channels)
    peak = tl.full((BLOCK, 1), float("-inf"), tl.float32)
    total, result = tl.zeros((BLOCK, 1), tl.float32), tl.zeros((BLOCK, WIDTH), tl.float32)
    for block in range(tl.cdiv(_length(lengths[1]), BLOCK)):
        columns = _span(block, _length(lengths[1]), BLOCK)
        k, v = _load(keys, at, columns, key_channels), _load(values, at, columns, value_channels)
        logits, _ = _logits(q, k, terms, at, rows, columns, HIDES, LOGITS, PRECISION)
        highest = tl.maximum(peak, tl.max(logits, 1, keep_dims=True))
        shift = tl.where(highest == float("-inf"), 0.0, highest)
        weights, decay = tl.exp(logits - shift), tl.exp(peak - shift)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        result = tl.dot(weights.to(v.dtype), v, result * decay, input_precision=PRECISION)
        peak = highest
    if not IS_PARTIAL:
        result /= tl.where((total == 0) & (IS_SAFE | ~rows[1][:, None]), 1.0, total)
    _store(results, at, rows, value_channels, result)
    _store(statistics[0], at, rows, _span(0, 1, 1), peak)
    _store(statistics[1], at, rows, _span(0, 1, 1), total)


@triton.jit
def _slopes(
    q, k, v, seed, terms, row_terms, at, rows, keys, HIDES: tl.constexpr, LOGITS: tl.constexpr, PRECISION: tl.constexpr
):
    """A block of the weights, and of the gradient of the logits."""
    logits, is_free = _logits(q, k, terms, at, rows, keys, HIDES, LOGITS, PRECISION)
    only = _span(0, 1, 1)
    weights = tl.exp(logits - _load(row_terms[0], at, rows, only)) * _load(row_terms[1], at, rows, only)
    slopes = weights * (tl.dot(seed, tl.trans(v), input_precision=PRECISION) - _load(row_terms[2], at, rows, only))
    return weights, tl.where(is_free, slopes, 0.0)


@triton.jit
def attention_backward(
    queries,
    keys,
    values,
    terms,
    seeds,
    row_terms,
    grads,
    sizes,
    lengths,
    OF_KEYS: tl.constexpr,
    HIDES: tl.constexpr,
    LOGITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The gradients of one block of keys and values, or of one block of queries."""
    program, count = tl.program_id(0).to(tl.int64), tl.cdiv(_length(lengths[OF_KEYS]), BLOCK)
    at, ours = _position(program // count, sizes), _span(program % count, _length(lengths[OF_KEYS]), BLOCK)
    key_channels, value_channels = _span(0, KEY_WIDTH, WIDTH), _span(0, VALUE_WIDTH, WIDTH)
    total = tl.zeros((BLOCK, WIDTH), tl.float32)
    if OF_KEYS:
        k, v = _load(keys, at, ours, key_channels), _load(values, at, ours, value_channels)
        of_values = tl.zeros((BLOCK, WIDTH), tl.float32)
        for block in range(tl.cdiv(_length(lengths[0]), BLOCK)):
            rows = _span(block, _length(lengths[0]), BLOCK)
            q, seed = _load(queries, at, rows, key_channels), _load(seeds, at, rows, value_channels)
            weights, slopes = _slopes(q, k, v, seed, terms, row_terms, at, rows, ours, HIDES, LOGITS, PRECISION)
            total = tl.dot(tl.trans(slopes.to(q.dtype)), q, total, input_precision=PRECISION)
            of_values = tl.dot(tl.trans(weights.to(q.dtype)), seed, of_values, input_precision=PRECISION)
        _store(grads[2], at, ours, value_channels, of_values)
    else:
        q, seed = _load(queries, at, ours, key_channels), _load(seeds, at, ours, value_channels)
        for block in range(tl.cdiv(_length(lengths[1]), BLOCK)):
            columns = _span(block, _length(lengths[1]), BLOCK)
            k, v = _load(keys, at, columns, key_channels), _load(values, at, columns, value_channels)
            _, slopes = _slopes(q, k, v, seed, terms, row_terms, at, ours, columns, HIDES, LOGITS, PRECISION)
            total = tl.dot(slopes.to(k.dtype), k, total, input_precision=PRECISION)
    _store(grads[OF_KEYS], at, ours, key_channels, total * terms[0])


@triton.jit
def attention_bias_backward(
    queries,
    keys,
    values,
    terms,
    seeds,
    row_terms,
    grad,
    sizes,
    lengths,
    sharers,
    HIDES: tl.constexpr,
    LOGITS: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    VALUE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """One block of a bias's gradient. Its ``sharers`` are consecutive in the batch, and are summed with no atomics."""
    program = tl.program_id(0).to(tl.int64)
    down, across = tl.cdiv(_length(lengths[0]), BLOCK), tl.cdiv(_length(lengths[1]), BLOCK)
    rows, columns = (
        _span(program // across % down, _length(lengths[0]), BLOCK),
        _span(program % across, _length(lengths[1]), BLOCK),
    )
    key_channels, value_channels = _span(0, KEY_WIDTH, WIDTH), _span(0, VALUE_WIDTH, WIDTH)
    first, total = program // across // down * _number(sharers), tl.zeros((BLOCK, BLOCK), tl.float32)
    for sharer in range(_length(sharers)):
        at = _position(first + sharer, sizes)
        q, seed = _load(queries, at, rows, key_channels), _load(seeds, at, rows, value_channels)
        k, v = _load(keys, at, columns, key_channels), _load(values, at, columns, value_channels)
        total += _slopes(q, k, v, seed, terms, row_terms, at, rows, columns, HIDES, LOGITS, PRECISION)[1]
    _store(grad, _position(first, sizes), rows, columns, total)


@triton.jit
def _merged(block, inner_block, lengths, stride, SIDE: tl.constexpr):
    """``SIDE`` indices of one dim by ``SIDE`` of the next, as one span whose indices are offsets."""
    places = tl.arange(0, SIDE * SIDE).to(tl.int64)
    outer, inner = block * SIDE + places // SIDE, inner_block * SIDE + places % SIDE
    return outer * stride + inner, (outer < lengths[0]) & (inner < lengths[1])


@triton.jit
def outer_projection(
    a,
    b,
    weight,
    divisor,
    result,
    lengths,
    PRECISION: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    OUT: tl.constexpr,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """``SIDE`` by ``SIDE`` pairs and ``WIDTH`` outputs. Their products exist ``SIDE`` by ``SIDE`` channels at a time.

    Each matrix has two dims merged in its rows or columns.
    """
    depth, height, breadth = _length(lengths[0]), _length(lengths[1]), _length(lengths[2])
    program, across, down = tl.program_id(0).to(tl.int64), tl.cdiv(breadth, SIDE), tl.cdiv(height, SIDE)
    at, i, j = (program // across // down,), program // across % down, program % across
    outputs, total = _span(tl.program_id(1), OUT, WIDTH), tl.zeros((SIDE * SIDE, WIDTH), tl.float32)
    pairs = _merged(i, j, (height, breadth), breadth, SIDE)
    counts = tl.where(pairs[1][:, None], _load(divisor, at, pairs, _span(0, 1, 1)), 1.0)
    for c in range(tl.cdiv(LEFT, SIDE)):
        left = _merged(i, c, (height, LEFT), LEFT, SIDE)
        for d in range(tl.cdiv(RIGHT, SIDE)):
            right = _merged(j, d, (breadth, RIGHT), RIGHT, SIDE)
            outer = tl.zeros((SIDE * SIDE, SIDE * SIDE), tl.float32)
            for block in range(tl.cdiv(depth, DEPTH)):
                rows = _span(block, depth, DEPTH)
                ours, theirs = _load(a, at, rows, left), _load(b, at, rows, right)
                outer = tl.dot(tl.trans(ours), theirs, outer, input_precision=PRECISION)
            by_pair = tl.reshape(tl.permute(tl.reshape(outer, (SIDE, SIDE, SIDE, SIDE)), (0, 2, 1, 3)), outer.shape)
            matrix = tl.trans(_load(weight, (), outputs, _merged(c, d, (LEFT, RIGHT), RIGHT, SIDE)))
            total = tl.dot((by_pair / counts).to(matrix.dtype), matrix, total, input_precision=PRECISION)
    _store(result, at, pairs, outputs, total)


@triton.jit
def _entry(table, places):
    """A table is a pointer to the start of its memory, and its offset there."""
    return tl.load(table[0] + _number(table[1]) + places).to(tl.uint64, bitcast=True)


@triton.jit
def draw(result, key, offsets, sizes, count, threshold, BITS: tl.constexpr, IS_UNIT: tl.constexpr, BLOCK: tl.constexpr):
    """The hash of each element's global index, as a number in [0, 1) or as whether it is below the threshold."""
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rest, words = places, tl.zeros((BLOCK,), tl.uint64)
    for dim in tl.static_range(len(sizes)):
        size = _length(sizes[len(sizes) - 1 - dim])
        words += _entry(offsets[len(sizes) - 1 - dim], rest % size)
        rest = rest // size
    words = words * _INCREMENT + _entry(key, 0)
    words = (words ^ (words >> 30)) * _MIX_1
    words = (words ^ (words >> 27)) * _MIX_2
    top = ((words ^ (words >> 31)) >> (64 - BITS)).to(tl.int64)
    values = top.to(tl.float32) * 2.0**-BITS if IS_UNIT else (top < _number(threshold)).to(tl.float32)
    tl.store(result + places, values, places < _length(count))
