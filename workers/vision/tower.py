"""The vision transformer, on either device."""

from collections.abc import Generator, Iterator
from functools import cache, partial
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.cpu import ThreadPool
from moeray.kernels.matrix import TYPES, Arena, Matrix, pack, packed_bytes
from moeray.kernels.ops import PAGE_TOKENS, Batch, Ops, Tensor, Weights, pages_for
from moeray.workers.checkpoints.checkpoint import Checkpoint
from moeray.workers.models.shortlist import Floats
from moeray.workers.spec import VisionSpec
from moeray.workers.vision.patches import Patches
from moeray.workers.vision.sizes import PIECE_PATCHES, padded, patch_operations, piece_widths

OnHost: TypeAlias = dict[str, Matrix | NDArray[np.float32]]
THREAD_OPERATIONS = 3e9  # in a piece, for each thread: some 40 ms of AVX2


class Tower:
    """It reads no weight until it is first used, and then keeps them all in the host's memory."""

    def __init__(self, checkpoint: Checkpoint, ops: Ops, threads: ThreadPool) -> None:
        assert checkpoint.spec.vision and checkpoint.tower
        self.spec, self._stored = checkpoint.spec.vision, checkpoint.tower
        self._ops, self._threads = ops, threads
        self._weights: OnHost = {}
        self._arena = Arena()

    def load(self) -> Iterator[None]:
        """Yields after each matrix. If it is closed early, the next call goes on from there."""
        for name, tensor in self._stored.tensors.items():
            if name in self._weights or name == "patch_embd.1":
                continue
            self._stored.require_unchanged()
            if name == "patch_embd":
                matrix = self._patch_matrix()
                self._weights[name] = self._pack("F32", matrix.view(np.uint8), matrix.shape[1])
            elif tensor.rows == 1 or name == "position_embd":
                self._weights[name] = np.array(tensor.floats()[0 if tensor.rows == 1 else ...])
            else:
                self._weights[name] = self._pack(tensor.format, tensor.raw(), tensor.columns)
            if tensor.rows > 1:
                yield

    def encode(self, pixels: bytes, width: int, height: int) -> Generator[None, None, Floats]:
        """Returns [tokens, hidden]. It yields after each short piece of work."""
        yield from self.load()
        patches = Patches(self.spec, pixels, width, height)
        work = _Encoding(self.spec, self._ops, self._weights, patches, self._piece(len(patches)))
        for _ in work.run():
            self._ops.read(work.residual[0, :1])  # or a GPU's queue would hold up other steps
            yield
        return work.embeddings

    def _piece(self, patches: int) -> int:
        """In patches. It follows from no timing, so that a picture always gives the same values."""
        most = PIECE_PATCHES
        if self._ops.on_host:
            affordable = THREAD_OPERATIONS * len(self._threads.cpus)
            most = min(max(int(affordable / patch_operations(self.spec, patches)), 64), most)
        even = -(-patches // -(-patches // most))
        token = self.spec.merge**2
        return min(even + -even % token, PIECE_PATCHES // token * token)

    def _patch_matrix(self) -> NDArray[np.float32]:
        """A picture is the same in every frame. Columns go in the order of `Patches.values`."""
        hidden, pixels, tensors = self.spec.hidden, self.spec.patch**2, self._stored.tensors
        parts = (tensors[name] for name in ("patch_embd", "patch_embd.1") if name in tensors)
        frames = np.concatenate([t.floats().reshape(hidden, 3, -1, pixels) for t in parts], 2)
        return frames.sum(2).swapaxes(1, 2).reshape(hidden, -1)

    def _pack(self, type: str, raw: NDArray[np.uint8], columns: int) -> Matrix:
        if columns != (whole := padded(columns)):  # floats, whose zero is all zero bytes
            raw = np.pad(raw, ((0, 0), (0, (whole - columns) * raw.shape[1] // columns)))
        memory = self._arena.take(packed_bytes(TYPES[type].format, len(raw), whole))
        return pack(type, raw, whole, self._threads, memory=memory)


def _on_device(ops: Ops, weights: OnHost, name: str) -> Weights:
    if isinstance(values := weights[name], Matrix):
        return ops.place(values)
    ops.write(values, placed := ops.zeros(values.shape))
    return placed


class _Encoding:
    """One tile's way through the tower. Only its residual, keys and values are kept whole.

    The device has one layer's weights at a time, since a card's memory is worth more as context.
    """

    def __init__(
        self, spec: VisionSpec, ops: Ops, weights: OnHost, patches: Patches, piece: int
    ) -> None:
        self._spec, self._ops, self._names, self._patches = spec, ops, weights.keys(), patches
        self._weight = cache(partial(_on_device, ops, weights))
        count, widths = len(patches), piece_widths(spec)
        self._pieces = [slice(at, min(at + piece, count)) for at in range(0, count, piece)]
        self._dims = spec.hidden // spec.heads
        self._buffers = {name: ops.zeros((piece, width)) for name, width in widths.items()}
        self._buffers["ids"] = ops.zeros((piece, widths["taps"]), "int32")
        self.residual = ops.zeros((count, spec.hidden))
        self._cos_sin: Tensor = ops.zeros((count, self._dims)) if spec.rope else None
        pages = pages_for(count)
        self._cache = ops.zeros((pages, PAGE_TOKENS, widths["keys_values"]), "bfloat16")
        self._positions, self._owners = ops.zeros((2, count), "int32")
        ops.write(np.arange(count, dtype=np.int32), self._positions)
        self.embeddings = np.empty((count // spec.merge**2, spec.out_dims), np.float32)

    def run(self) -> Iterator[None]:
        for piece in self._pieces:
            self._embed(piece)
            yield
        for layer in (f"blk.{index}." for index in range(self._spec.layers)):
            self._weight.cache_clear()
            for piece in self._pieces:
                self._store(layer, piece)
                yield
            for piece in self._pieces:
                self._attend(layer, piece)
                self._feed_forward(layer, piece)
                yield
        self._weight.cache_clear()
        for piece in self._pieces:
            self._merge(piece)
            yield

    def _embed(self, piece: slice) -> None:
        ops, x = self._ops, self.residual[piece]
        pixels, ids, weights = self._rows(piece, "pixels", "ids", "taps")
        values = self._patches.values(piece)
        ops.write(np.pad(values, ((0, 0), (0, pixels.shape[1] - values.shape[1]))), pixels)
        self._linear("patch_embd", pixels, x)
        for host, device in zip(self._patches.positions(piece), (ids, weights), strict=True):
            ops.write(host, device)
        ops.add_rows(self._weight("position_embd"), ids, weights, x)
        if self._cos_sin is not None:
            ops.write(self._patches.cos_sin(piece), self._cos_sin[piece])

    def _store(self, layer: str, piece: slice) -> None:
        [both] = self._rows(piece, "keys_values")
        heads = self._heads(layer, "kv", piece, both)
        self._rotate(piece, heads[:, : self._spec.heads])
        pages = self._positions[None, : len(self._cache)]
        self._ops.store(
            both, Batch(self._positions[piece], self._owners[piece], pages), self._cache
        )

    def _attend(self, layer: str, piece: slice) -> None:
        ops, x = self._ops, self.residual[piece]
        normed, queries, attended, product = self._rows(
            piece, "normed", "queries", "attended", "product"
        )
        queries = self._heads(layer, "q", piece, queries)
        self._rotate(piece, queries)
        attended = attended.reshape(queries.shape)
        ops.attend_all(queries, self._cache, len(self._patches), self._dims**-0.5, attended)
        narrow = attended.reshape(-1, attended.shape[2])[:, : self._dims]
        ops.copy(narrow, normed.reshape(narrow.shape))
        self._linear(f"{layer}attn_out", normed, product)
        ops.add(product, 1.0, x)

    def _feed_forward(self, layer: str, piece: slice) -> None:
        normed, inner, product = self._rows(piece, "normed", "inner", "product")
        self._norm(f"{layer}ln2", self.residual[piece], normed)
        self._linear(f"{layer}ffn_up", normed, inner[:, : self._spec.inner])
        self._ops.gelu(inner, False)
        self._linear(f"{layer}ffn_down", inner, product)
        self._ops.add(product, 1.0, self.residual[piece])

    def _merge(self, piece: slice) -> None:
        normed, product, out = self._rows(piece, "normed", "product", "out")
        self._norm("post_ln", self.residual[piece], normed)
        if "mm.norm" in self._names:
            self._norm("mm.norm", normed, normed)
        token = self._spec.merge**2
        merged, product, out = (x.reshape(len(x) // token, -1) for x in (normed, product, out))
        if "mm.up" in self._names:
            self._linear("mm.up", merged, product)
            self._ops.gelu(merged := product, True)
        self._linear("mm.out", merged, out := out[:, : self._spec.out_dims])
        self.embeddings[piece.start // token : piece.stop // token] = self._ops.read(out)

    def _rows(self, piece: slice, *names: str) -> list[Tensor]:
        return [self._buffers[name][: piece.stop - piece.start] for name in names]

    def _norm(self, name: str, x: Tensor, out: Tensor) -> None:
        weight, bias = self._weight(name), self._weight(f"{name}.bias")
        self._ops.layer_norm(x, weight, bias, self._spec.norm_eps, out)

    def _linear(self, name: str, x: Tensor, out: Tensor) -> None:
        self._ops.project(x, (self._weight(name), out))
        if (bias := f"{name}.bias") in self._names:
            self._ops.add_bias(self._weight(bias), out)

    def _heads(self, layer: str, parts: str, piece: slice, out: Tensor) -> Tensor:
        """The heads of each part in turn, padded with the zeros that `out` began with."""
        normed, products = self._rows(piece, "normed", f"narrow_{parts}")
        self._norm(f"{layer}ln1", self.residual[piece], normed)
        for index, part in enumerate(parts):
            own = products[:, index * self._spec.hidden : (index + 1) * self._spec.hidden]
            self._linear(f"{layer}attn_{part}", normed, own)
        narrow = products.reshape(-1, self._dims)
        self._ops.copy(narrow, out.reshape(len(narrow), -1)[:, : self._dims])
        return out.reshape(len(out), -1, padded(self._dims))

    def _rotate(self, piece: slice, heads: Tensor) -> None:
        if rope := self._spec.rope:
            self._ops.rotate(heads[:, :, : self._dims], self._cos_sin[piece], rope.adjacent_pairs)
