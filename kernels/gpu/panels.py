"""Reading packed panels (csrc/core/layouts.h) inside a kernel.

Every function takes `block`, pointers to the start of a block, and `row`, 0 to 31. They broadcast
against each other and the other indices, so the caller chooses the tile's shape.
"""

import triton
import triton.language as tl

from moeray.kernels.gpu.primitives import byte_as_float, pick_bytes

ROWS = tl.constexpr(32)
VECTOR = tl.constexpr(128)  # bytes: one word for each row


@triton.jit
def element(at, index, dtype: tl.constexpr):
    return tl.load(at.to(tl.pointer_type(dtype)) + index)


@triton.jit
def _fields(plane, row, quad, WIDTH: tl.constexpr):
    word = element(plane, quad * WIDTH // 8 * ROWS + row, tl.uint32)
    if WIDTH == 8:
        return word
    else:
        return (word >> (quad * WIDTH % 8)) & (((1 << WIDTH) - 1) * 0x01010101)


@triton.jit
def _looked_up(block, row, quad, codebook, L: tl.constexpr):
    """The low three bits of four codes. `quad` counts from the block's first."""
    QUADS: tl.constexpr = L.entry_columns // 4
    entry = quad // QUADS
    planes = block + L.indices_at + entry // 32 * (L.index_bits * VECTOR)
    four, shift = entry % 32 // 4, entry % 4 * 8
    index = (_fields(planes, row, four, 8) >> shift) & 0xFF
    if L.index_bits > 8:
        index |= ((_fields(planes + 8 * VECTOR, row, four, L.index_bits - 8) >> shift) & 0xFF) << 8
    return (element(codebook, index, tl.uint32) >> (quad % QUADS * 4)) & 0x07070707


@triton.jit
def values(block, row, chunk, quad, codebook, L: tl.constexpr):
    """A byte each for columns 32 * chunk + 4 * quad and the next three, with L.zero still in."""
    planes = block + chunk * ((L.low_bits + L.high_bits) * VECTOR)
    if L.index_bits:
        codes = _looked_up(block, row, 8 * chunk + quad, codebook, L)
    else:
        codes = _fields(planes, row, quad, L.low_bits)
    if L.high_bits:
        high = _fields(planes + L.low_bits * VECTOR, row, quad, L.high_bits)
        codes |= high << (3 if L.index_bits else L.low_bits)
    codes = codes.to(tl.uint32)
    if L.has_table:
        none = tl.zeros_like(codes)
        nibbles = pick_bytes(codes | (codes >> 4), none, none + 0x4420)
        first = pick_bytes(none + L.table0, none + L.table1, nibbles & 0x7777)
        second = pick_bytes(none + L.table2, none + L.table3, nibbles & 0x7777)
        codes = pick_bytes(first, second, ((nibbles & 0x8888) >> 1) | 0x3210)
    return codes


@triton.jit
def scales(block, row, group, L: tl.constexpr):
    """(scale, offset) such that weight = scale * value - offset."""
    if L.bf16_scale:
        scale = element(block + L.d_at, row, tl.bfloat16).to(tl.float32)
    else:
        scale = element(block + L.d_at, row, tl.float16).to(tl.float32)
    minimum = 0.0
    if L.has_min:
        minimum = element(block + (L.d_at + 2 * ROWS), row, tl.float16).to(tl.float32)
    if L.subs == "nibbles":
        both = element(block + L.subs_at, group * ROWS + row, tl.uint8)
        scale *= (both & 15).to(tl.float32)
        minimum *= (both >> 4).to(tl.float32)
    elif L.subs == "odd":
        both = element(block + L.subs_at, group // 2 * ROWS + row, tl.uint8).to(tl.int32)
        scale *= (2 * ((both >> (group % 2 * 4)) & 15) + 1).to(tl.float32) * (1 / L.divisor)
    elif L.subs == "bytes":
        scale *= element(block + L.subs_at, group * ROWS + row, tl.int8).to(tl.float32)
        if L.has_min:
            minimums = block + (L.subs_at + L.block // L.group * ROWS)
            minimum *= element(minimums, group * ROWS + row, tl.uint8).to(tl.float32)
    return scale, scale * L.zero + minimum


@triton.jit
def floats(block, row, column, NEXT: tl.constexpr, L: tl.constexpr):
    """Unscaled weights as float32, from `column` + NEXT of the block. BF16's `column` is even."""
    if L.kind == "f32":
        return element(block, (column + NEXT) * ROWS + row, tl.float32)
    elif L.kind == "f16":
        return element(block, (column + NEXT) * ROWS + row, tl.float16).to(tl.float32)
    elif L.kind == "fp8":  # by hand, since the instruction is newer than sm_86
        byte = element(block, (column + NEXT) * ROWS + row, tl.int8).to(tl.int32)
        return ((byte << 20) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120
    else:
        pair = element(block, column // 2 * ROWS + row, tl.uint32)
        return ((pair >> (NEXT * 16)) << 16).to(tl.uint32).to(tl.float32, bitcast=True)


@triton.jit
def _number(codes, index: tl.constexpr):
    return byte_as_float(codes, index, 0x4B) - 2.0**23  # 0x4B000000 is 2^23, whose last bit is 1


@triton.jit
def weights(panel, row, first, codebook, L: tl.constexpr, COLUMNS: tl.constexpr):
    """Float32 [rows, COLUMNS] from column `first`, a multiple of COLUMNS, on.

    `panel` and `row` are [rows].
    """
    if L.kind == "integer":
        GROUPS: tl.constexpr = COLUMNS // L.group
        QUADS: tl.constexpr = L.group // 4
        column = first + tl.arange(0, GROUPS)[None, :, None] * L.group
        block = panel[:, None, None] + column // L.block * L.block_bytes
        column %= L.block
        quad = column % 32 // 4 + tl.arange(0, QUADS)[None, None, :]
        codes = values(block, row[:, None, None], column // 32, quad, codebook, L)
        scale, offset = scales(block, row[:, None, None], column // L.group, L)
        w0 = _number(codes, 0) * scale - offset
        w1 = _number(codes, 1) * scale - offset
        w2 = _number(codes, 2) * scale - offset
        w3 = _number(codes, 3) * scale - offset
        return tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (row.shape[0], COLUMNS))
    elif L.kind == "fp8":  # a tile lies within one block
        block = (panel + first // L.block * L.block_bytes)[:, None]
        column = first % L.block + tl.arange(0, COLUMNS)[None, :]
        scale = element(block + L.d_at, row[:, None], tl.float32)
        return floats(block, row[:, None], column, 0, L) * scale
    elif L.kind == "bf16":
        column = first + 2 * tl.arange(0, COLUMNS // 2)[None, :]
        even = floats(panel[:, None], row[:, None], column, 0, L)
        odd = floats(panel[:, None], row[:, None], column, 1, L)
        return tl.reshape(tl.join(even, odd), (row.shape[0], COLUMNS))
    else:
        column = first + tl.arange(0, COLUMNS)[None, :]
        return floats(panel[:, None], row[:, None], column, 0, L)
