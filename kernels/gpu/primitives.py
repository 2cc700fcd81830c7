"""The few instructions that Triton's interpreter lacks, each beside a plain equivalent."""

import time

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def dot(a, b, total):
    """total + a @ b. Float32 operands keep their precision."""
    if INTERPRETED:  # which holds bfloat16 as integers
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        return tl.dot(a, b, total, input_precision="tf32x3")


@triton.jit
def narrow(x, dtype: tl.constexpr):
    """Convert to `dtype`, rounding to nearest."""
    if INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:  # which truncates
        bits = x.to(tl.uint32, bitcast=True)
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def pick_bytes(low, high, choices):
    """Result byte i is the byte of (high, low) that nibble i of `choices` numbers, 0 to 7."""
    if INTERPRETED:
        picked = tl.zeros_like(choices)
        for i in tl.static_range(4):
            choice = (choices >> (4 * i)) & 7
            word = tl.where(choice < 4, low, high).to(tl.uint32)
            picked |= ((word >> (8 * (choice & 3))) & 0xFF) << (8 * i)
        return picked
    else:
        return tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.uint32, True, 1
        )


@triton.jit
def byte_as_float(word, index: tl.constexpr, top: tl.constexpr):
    """The float32 whose lowest byte is the word's byte `index`, and whose highest is `top`."""
    if INTERPRETED:
        bits = ((word >> (8 * index)) & 0xFF) | (top << 24)
    else:  # one instruction, where the compiler would shift and mask
        none = tl.zeros_like(word)
        bits = pick_bytes(word, none + (top << 24), none + (0x7440 + index))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def halves(word):
    """Both bfloat16 of each word, along a new last axis."""
    if INTERPRETED:
        return tl.join(word.to(tl.uint16), (word >> 16).to(tl.uint16)).to(tl.bfloat16, bitcast=True)
    else:  # no instruction at all, if they are used as a pair again
        low, high = tl.inline_asm_elementwise(
            "mov.b32 {$0, $1}, $2;", "=h,=h,r", [word], (tl.bfloat16, tl.bfloat16), True, 1
        )
        return tl.join(low, high)


@triton.jit
def multiply_add(a, b, c):
    """a * b + c in bfloat16, rounded once, two to an instruction. Subnormal numbers count."""
    if INTERPRETED:
        return narrow(_widen(a) * _widen(b) + _widen(c), tl.bfloat16)
    else:  # impure, or the compiler gives each `dot` of the result a copy in a slower layout
        return tl.inline_asm_elementwise(
            "fma.rn.bf16x2 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.bfloat16, False, 2
        )


@triton.jit
def _widen(x):
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


if INTERPRETED:  # the compiler refuses a kernel that so much as names the host's clock

    def nanoseconds():
        return tl.full((), time.monotonic_ns(), tl.int64)

else:

    @triton.jit
    def nanoseconds():
        return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, False, 1)


@triton.jit
def fence():
    """Order this thread's memory accesses, as the host sees them."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)
