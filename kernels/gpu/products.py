"""Products with packed matrices: one kernel for decode and one for prefill, for every layout.

Both compute out[token, lane] = matrix @ x[token, lane] over a stack of matrices. In a plain
product there is one lane. For MLA's up-projections the lane is the head, and numbers the matrix.
For routed experts it is one of the token's choices, and a table gives the matrix.

With an ACTIVATION, `out` holds a gate's product on entry, and becomes activation(gate, product).
`biases`, [experts, ROWS], are added to routed experts' products before that.
"""

import triton
import triton.language as tl

from moeray.kernels.gpu import panels
from moeray.kernels.gpu.primitives import byte_as_float, dot, narrow

# A byte, read as the bits of a float, is that integer times 2^-149: a conversion for free.
# Activations are raised to keep the products normal, which holds for 2^-77 < |x| < 2^28.
RAISE = tl.constexpr(2.0**100)
RESTORE = tl.constexpr(2.0**49)


@triton.jit
def _finish(out, product, inside, ACTIVATION: tl.constexpr):
    if ACTIVATION is not None:
        gate = tl.load(out, inside, 0.0).to(tl.float32)
        tl.debug_barrier()  # in a small tile, several threads read what one of them overwrites
        if ACTIVATION.limit < float("inf"):  # unlike `minimum`, `where` lets a NaN pass
            gate = tl.where(gate > ACTIVATION.limit, ACTIVATION.limit, gate)
            product = tl.where(product > ACTIVATION.limit, ACTIVATION.limit, product)
            product = tl.where(product < -ACTIVATION.limit, -ACTIVATION.limit, product)
        product = (product + ACTIVATION.shift) * gate * tl.sigmoid(gate * ACTIVATION.gain)
    tl.store(out, narrow(product, out.dtype.element_ty), inside)


@triton.jit
def _four(x):
    """[a, b, 4] as four [a, b, 1]."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1], 2, 2)))
    x0, x2 = tl.split(even)
    x1, x3 = tl.split(odd)
    return x0[:, :, None], x1[:, :, None], x2[:, :, None], x3[:, :, None]


@triton.jit
def _chunk_sums(panel, row, chunk, x, codebook, L: tl.constexpr):
    """Each row's dot product with the 32 columns of each chunk, [chunks, rows / 4, 4].

    A thread holds four rows of one chunk. Activations are loaded in that same shape, with four
    columns in place of the rows, so that nothing passes between threads.
    """
    block = panel + chunk // (L.block // 32) * L.block_bytes
    x += chunk * 32 + tl.arange(0, 4)[None, None, :]
    x = tl.broadcast_to(x, (chunk.shape[0], row.shape[1], 4))
    chunk %= L.block // 32
    total = tl.zeros(x.shape, tl.float32)
    if L.kind == "integer":
        for part in tl.static_range(32 // L.group):
            products = tl.zeros(x.shape, tl.float32)
            x_sum = tl.zeros((x.shape[0], x.shape[1], 1), tl.float32)
            for quad in tl.static_range(part * L.group // 4, (part + 1) * L.group // 4):
                codes = panels.values(block, row, chunk, quad, codebook, L)
                xs = _four(tl.load(x + 4 * quad).to(tl.float32))
                for i in tl.static_range(4):
                    products += byte_as_float(codes, i, 0) * (xs[i] * RAISE)
                    x_sum += xs[i]
            scale, offset = panels.scales(block, row, chunk * (32 // L.group) + part, L)
            total += products * RESTORE * scale - x_sum * offset
    else:
        first = chunk * 32 if L.kind == "fp8" else 0
        for quad in tl.static_range(8):
            xs = _four(tl.load(x + 4 * quad).to(tl.float32))
            for i in tl.static_range(4):
                total += panels.floats(block, row, first + 4 * quad + i // 2 * 2, i % 2, L) * xs[i]
        if L.kind == "fp8":
            total *= panels.element(block + L.d_at, row, tl.float32)
    return total


@triton.jit(do_not_specialize=["tokens"])
def vector_product(
    stack, matrix_bytes, codebook, x, x_token, x_lane, out, out_token, out_lane, tokens,
    ids, slots, biases,
    L: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_CHUNKS: tl.constexpr,
):  # fmt: skip
    """Bound by memory, and exact in float32. The grid is (tokens * row tiles, lanes).

    With `ids`, [tokens, lanes], the matrix is slots[id]; for a negative one nothing is written.
    """
    token, tile, lane = tl.program_id(0) % tokens, tl.program_id(0) // tokens, tl.program_id(1)
    matrix = lane
    if ids is not None:
        expert = tl.load(ids + token * tl.num_programs(1) + lane)
        matrix = tl.load(slots + expert, expert >= 0, -1)
        if matrix < 0:
            return
    PANEL_BYTES: tl.constexpr = COLUMNS // L.block * L.block_bytes
    CHUNKS: tl.constexpr = COLUMNS // 32
    first = tile * TILE_ROWS
    panel = stack + matrix.to(tl.int64) * matrix_bytes + (first // 32).to(tl.int64) * PANEL_BYTES
    within = tl.arange(0, TILE_ROWS // 4)[:, None] * 4 + tl.arange(0, 4)[None, :]
    row = (tile % (32 // TILE_ROWS) * TILE_ROWS + within)[None, :, :]
    x += token * x_token + lane * x_lane

    total = tl.zeros((TILE_CHUNKS, TILE_ROWS // 4, 4), tl.float32)
    for start in range(0, CHUNKS, TILE_CHUNKS):
        chunk = start + tl.arange(0, TILE_CHUNKS)[:, None, None]
        if CHUNKS % TILE_CHUNKS == 0:
            total += _chunk_sums(panel, row, chunk, x, codebook, L)
        else:
            sums = _chunk_sums(panel, row, tl.minimum(chunk, CHUNKS - 1), x, codebook, L)
            total += tl.where(chunk < CHUNKS, sums, 0.0)
    product, inside = tl.sum(total, 0), first + within < ROWS
    if biases is not None:
        product += tl.load(biases + expert * ROWS + first + within, inside, 0.0)
    _finish(out + token * out_token + lane * out_lane + first + within, product, inside, ACTIVATION)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["members"])
def matrix_product(
    stack, matrix_bytes, codebook, x, x_token, x_lane, out, out_token, out_lane, tokens,
    members, starts, pairs, biases,
    L: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ACTIVATION: tl.constexpr,
    LANES: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_TOKENS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """On tensor cores, in bfloat16 unless the weights are finer.

    The grid is (token tiles, row tiles, matrices); too few token tiles take turns. With `members`,
    matrix m is expert members[m] (or none, if negative), and that expert's work is
    pairs[starts[expert] : starts[expert + 1]], each token * LANES + lane.
    """
    matrix = tl.program_id(2)
    begin, end = 0, tokens
    if members is not None:
        expert = tl.load(members + matrix)
        if expert < 0:
            return
        begin, end = tl.load(starts + expert), tl.load(starts + expert + 1)
    PANEL_BYTES: tl.constexpr = COLUMNS // L.block * L.block_bytes
    OPERAND: tl.constexpr = tl.float32 if L.kind == "f32" or L.kind == "f16" else tl.bfloat16
    row = tl.program_id(1) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    panel = tl.minimum(row // 32, (ROWS - 1) // 32).to(tl.int64) * PANEL_BYTES
    panel += stack + matrix.to(tl.int64) * matrix_bytes

    begin += tl.program_id(0) * TILE_TOKENS
    for start in range(begin, end, tl.num_programs(0) * TILE_TOKENS):
        index = start + tl.arange(0, TILE_TOKENS)
        token, lane = tl.minimum(index, end - 1), matrix
        if members is not None:
            pair = tl.load(pairs + token)
            token, lane = pair // LANES, pair % LANES
        token = token.to(tl.int64)
        inputs = x + (token * x_token + lane * x_lane)[None, :]
        inputs += tl.arange(0, TILE_COLUMNS)[:, None]
        total = tl.zeros((TILE_ROWS, TILE_TOKENS), tl.float32)
        for first in range(0, COLUMNS, TILE_COLUMNS):
            w = panels.weights(panel, row % 32, first, codebook, L, TILE_COLUMNS)
            total = dot(narrow(w, OPERAND), narrow(tl.load(inputs + first), OPERAND), total)
        if biases is not None:
            total += tl.load(biases + expert * ROWS + row, row < ROWS, 0.0)[:, None]
        outputs = out + (token * out_token + lane * out_lane)[None, :] + row[:, None]
        _finish(outputs, total, (row < ROWS)[:, None] & (index < end)[None, :], ACTIVATION)


@triton.jit
def embed(
    table, codebook, tokens, scale, out, out_token,
    L: tl.constexpr, COLUMNS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, column tiles)."""
    token, first = tl.program_id(0), tl.program_id(1) * TILE_COLUMNS
    row = tl.load(tokens + token + tl.arange(0, 1))
    panel = table + (row // 32).to(tl.int64) * (COLUMNS // L.block * L.block_bytes)
    w = panels.weights(panel, row % 32, first, codebook, L, TILE_COLUMNS)
    tl.store(out + token * out_token + first + tl.arange(0, TILE_COLUMNS)[None, :], w * scale)
