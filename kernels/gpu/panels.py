"""Reading packed panels (csrc/core/layouts.h) inside a kernel.

Every function takes `block`, pointers to the start of a block, and `row`, 0 to 31. They broadcast
against each other and the other indices, so the caller chooses the tile's shape.
"""

import triton
import triton.language as tl

from moeray.kernels.gpu.primitives import byte_as_float, pick_bytes

ROWS = tl.constexpr(32)
VECTOR = tl.constexpr(128)  # bytes: one word for each row
TRELLIS_FACTOR, TRELLIS_START = tl.constexpr(0xCBAC1FED), tl.constexpr(4096)  # core/tables.h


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
def _index(block, row, entry, L: tl.constexpr):
    """`entry` counts from the block's first."""
    planes = block + L.indices_at + entry // 32 * (L.index_bits * VECTOR)
    four, shift = entry % 32 // 4, entry % 4 * 8
    index = (_fields(planes, row, four, 8) >> shift) & 0xFF
    if L.index_bits == 13:
        high = _fields(planes + 8 * VECTOR, row, four, 4)
        index |= (((high | _fields(planes + 12 * VECTOR, row, four, 1) << 4) >> shift) & 0xFF) << 8
    elif L.index_bits > 8:
        index |= ((_fields(planes + 8 * VECTOR, row, four, L.index_bits - 8) >> shift) & 0xFF) << 8
    return index


@triton.jit
def _word(codes, TABLE: tl.constexpr, AT: tl.constexpr):
    return tl.zeros_like(codes) + ((TABLE >> (8 * AT)) & 0xFFFFFFFF)


@triton.jit
def _look_up(codes, TABLE: tl.constexpr, BITS: tl.constexpr):
    """Each byte's entry, by halves of the table until eight are left."""
    none = tl.zeros_like(codes)
    if BITS <= 3:
        low = codes & 0x07070707
        nibbles = pick_bytes(low | (low >> 4), none, none + 0x4420)
        return pick_bytes(_word(codes, TABLE, 0), _word(codes, TABLE, 4), nibbles)
    else:
        first = _look_up(codes, TABLE, BITS - 1)
        second = _look_up(codes, TABLE >> (4 << BITS), BITS - 1)
        return first ^ ((first ^ second) & ((codes >> (BITS - 1)) & 0x01010101) * 255)


@triton.jit
def _pairs(block, row, quad, L: tl.constexpr):
    """Four codes into a table that has the pairs' second values after their first."""
    planes = block + L.indices_at + quad // 16 * (L.index_bits * VECTOR)
    four = quad % 16 // 2
    indices = _fields(planes, row, four, 4) | _fields(planes + 4 * VECTOR, row, four, 1) << 4
    return ((indices >> (quad % 2 * 8)) & 0x00FF00FF) * 0x0101 + 0x20002000


@triton.jit
def _trellis(block, row, chunk, quad, L: tl.constexpr):
    seed = _index(block, row, (32 * chunk + 4 * quad) // L.entry_columns, L)
    state = seed.to(tl.uint32) + TRELLIS_START
    if L.entry_columns == 8:
        state = tl.where(quad % 2 == 1, state * (TRELLIS_FACTOR**4 % 2**32), state)
    codes = tl.zeros_like(state)
    for i in tl.static_range(4):
        state *= TRELLIS_FACTOR
        value = (((state & 0x3F3F3F3F) * 0x01010101) >> 24) + 2
        if L.high_bits:
            negative = (_fields(block + chunk * VECTOR, row, quad, 1) >> (8 * i)) & 1
            value = tl.where((value >> 7) == negative, 256 - value, value)
        codes |= value << (8 * i)
    return codes


@triton.jit
def values(block, row, chunk, quad, codebook, L: tl.constexpr):
    """A byte each for columns 32 * chunk + 4 * quad and the next three, with L.zero still in."""
    planes = block + chunk * ((L.low_bits + L.high_bits) * VECTOR)
    high = planes + L.low_bits * VECTOR
    if L.entries == "trellis":
        return _trellis(block, row, chunk, quad, L)
    elif L.entries == "pairs":
        return _look_up(_pairs(block, row, 8 * chunk + quad, L).to(tl.uint32), L.table, 6)
    elif L.entries == "codebook":
        index = _index(block, row, (32 * chunk + 4 * quad) // L.entry_columns, L)
        codes = element(codebook, index, tl.uint32) >> (quad % (L.entry_columns // 4) * 4)
        codes &= 0x07070707
        if L.high_bits:
            codes |= _fields(high, row, quad, 1) << 3
        return _look_up(codes.to(tl.uint32), L.table, 3 + L.high_bits)
    else:
        codes = _fields(planes, row, quad, L.low_bits)
        if L.high_bits:
            codes |= _fields(high, row, quad, L.high_bits) << L.low_bits
        codes = codes.to(tl.uint32)
        if L.table != 0:
            codes = _look_up(codes, L.table, L.low_bits + L.high_bits)
        return codes


@triton.jit
def _e4m3(byte):
    """From an int8, by hand, since the instruction is newer than sm_86."""
    return ((byte.to(tl.int32) << 20) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def scales(block, row, group, L: tl.constexpr):
    """(scale, offset) such that weight = scale * value - offset."""
    if L.d_kind == "f32":
        scale = element(block + L.d_at, row, tl.float32)
    elif L.d_kind == "bf16":
        scale = element(block + L.d_at, row, tl.bfloat16).to(tl.float32)
    else:
        scale = element(block + L.d_at, row, tl.float16).to(tl.float32)
    if L.divisor > 1:
        scale *= 1 / L.divisor
    minimum = 0.0
    if L.has_min:
        minimum = element(block + (L.d_at + 2 * ROWS), row, tl.float16).to(tl.float32)
    if L.subs == "nibbles":
        both = element(block + L.subs_at, group * ROWS + row, tl.uint8)
        scale *= (both & 15).to(tl.float32)
        minimum *= (both >> 4).to(tl.float32)
    elif L.subs == "indexed":
        both = element(block + L.subs_at, group // 2 * ROWS + row, tl.uint8).to(tl.int32)
        index = ((both >> (group % 2 * 4)) & 15).to(tl.uint32)
        scale *= (_look_up(index, L.sub_table, 4) & 0xFF).to(tl.float32) - 128
    elif L.subs == "float8":
        scale *= _e4m3(element(block + L.subs_at, group * ROWS + row, tl.int8))
    elif L.subs == "bytes":
        scale *= element(block + L.subs_at, group * ROWS + row, tl.int8).to(tl.float32)
        if L.has_min:
            minimums = block + (L.subs_at + L.block // L.group * ROWS)
            minimum *= element(minimums, group * ROWS + row, tl.uint8).to(tl.float32)
    if L.shift:
        shifts = element(block + L.shifts_at, row, tl.uint16).to(tl.int32)
        minimum = -scale * (((shifts >> group) & 1) * L.shift).to(tl.float32)
    return scale, scale * L.zero + minimum


@triton.jit
def floats(block, row, column, NEXT: tl.constexpr, L: tl.constexpr):
    """Unscaled weights as float32, from `column` + NEXT of the block. BF16's `column` is even."""
    if L.kind == "f32":
        return element(block, (column + NEXT) * ROWS + row, tl.float32)
    elif L.kind == "f16":
        return element(block, (column + NEXT) * ROWS + row, tl.float16).to(tl.float32)
    elif L.kind == "fp8":
        return _e4m3(element(block, (column + NEXT) * ROWS + row, tl.int8))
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
