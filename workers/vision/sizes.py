"""What a tower costs, for the plan."""

from collections import Counter

from moeray.kernels.matrix import PANEL_ROWS, TYPES, packed_bytes
from moeray.kernels.ops import PAGE_TOKENS, pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint, split_name
from moeray.workers.spec import VisionSpec
from moeray.workers.vision.tiles import most_tile_tokens

PIECE_PATCHES = 1024  # the most that one piece of work takes
TAPS = {"bilinear": 2, "bicubic": 4}  # learned positions that a patch mixes, along each side


def padded(dims: int) -> int:
    """The kernels take matrices' widths and heads' sizes in multiples of 32."""
    return dims + -dims % PANEL_ROWS


def piece_widths(spec: VisionSpec) -> dict[str, int]:
    """Of the float32 buffers that have a row for each patch of a piece."""
    heads = spec.heads * padded(spec.hidden // spec.heads)
    return {
        "pixels": padded(3 * spec.patch**2),
        "taps": TAPS[spec.interpolation] ** 2,
        "normed": spec.hidden,
        "product": spec.hidden,
        "narrow_q": spec.hidden,
        "narrow_kv": 2 * spec.hidden,
        "queries": heads,
        "attended": heads,
        "keys_values": 2 * heads,
        "inner": padded(spec.inner),
        "out": -(-spec.out_dims // spec.merge**2),
    }


def weight_bytes(checkpoint: Checkpoint) -> Counter[int | None]:
    """By layer. Those before and after the layers go together."""
    sizes: Counter[int | None] = Counter()
    if not (checkpoint.tower and (spec := checkpoint.spec.vision)):
        return sizes
    sizes[None] = packed_bytes("F32", spec.hidden, padded(3 * spec.patch**2))
    for name, tensor in checkpoint.tower.tensors.items():
        if name in ("patch_embd", "patch_embd.1"):
            continue
        if tensor.rows == 1 or name == "position_embd":
            size = 4 * tensor.rows * tensor.columns
        else:
            size = packed_bytes(TYPES[tensor.format].format, tensor.rows, padded(tensor.columns))
        sizes[split_name(name)[0]] += size
    return sizes


def device_bytes(checkpoint: Checkpoint) -> int:
    """On a card, while it encodes the largest tile: its buffers, and one layer's weights."""
    spec = checkpoint.spec.vision
    return working_bytes(spec) + max(weight_bytes(checkpoint).values()) if spec else 0


def working_bytes(spec: VisionSpec) -> int:
    """On the device, while it encodes the largest tile."""
    patches, widths = most_tile_tokens(spec) * spec.merge**2, piece_widths(spec)
    whole = 4 * (spec.hidden + spec.hidden // spec.heads + 2) + 2 * widths["keys_values"]
    piece = 4 * (sum(widths.values()) + widths["taps"])
    return pages_for(patches) * PAGE_TOKENS * whole + min(patches, PIECE_PATCHES) * piece


def scratch_bytes(spec: VisionSpec) -> int:
    """Of a GPU's, where a product's input is rounded to bfloat16."""
    return 2 * PIECE_PATCHES * max(padded(spec.inner), spec.hidden)


def patch_operations(spec: VisionSpec, patches: int) -> int:
    """For one of that many patches, in one layer."""
    return 4 * spec.hidden * (2 * spec.hidden + spec.inner + patches)
