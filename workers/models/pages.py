"""State that grows with the tokens, in pages."""

from bisect import bisect_left
from collections.abc import Iterable

from moeray.kernels import kv
from moeray.kernels.kv import KvDtype, row_bytes
from moeray.kernels.ops import PAGE_TOKENS, Ops, Tensor
from moeray.workers.models.rope import rotate_back
from moeray.workers.models.step import Capacity, Page
from moeray.workers.spec import MixerSpec, ModelSpec


class Pages:
    """That of the layers in `held`, on their device.

    After its pages, an MTP layer has a spare one for each span of a step.
    """

    def __init__(self, ops: Ops, spec: ModelSpec, capacity: Capacity, held: range) -> None:
        self._ops = ops
        self.arrays: dict[int, dict[str, Tensor]] = {layer: {} for layer in held}
        self._stacks: dict[str, tuple[Tensor, slice]] = {}  # with their place in the model's
        for name, stack in spec.page_stacks.items():
            own = slice(bisect_left(stack.layers, held.start), bisect_left(stack.layers, held.stop))
            if not (layers := stack.layers[own]):
                continue
            count, spares = len(layers) * capacity.pages, capacity.step_spans
            shape = (
                count + spares * (spec.main_layers in layers),
                PAGE_TOKENS // stack.array.tokens_per_row,
            )
            if capacity.kv_dtype == "bf16":
                pages = ops.zeros((*shape, stack.array.dims), "bfloat16")
            else:
                pages = ops.zeros((*shape, row_bytes(stack.array.dims, "q8")), "uint8")
            by_layer = pages[:count].reshape(len(layers), capacity.pages, *pages.shape[1:])
            self._stacks[name] = by_layer, own
            for layer, rows in zip(layers, by_layer, strict=True):
                drafts = layer == spec.main_layers
                self.arrays[layer][stack.name] = pages[count - capacity.pages :] if drafts else rows
        for layer in held:
            if (source := spec.mixers[layer].source_layer()) is not None:
                self.arrays[layer] = self.arrays[source]

    def read(self, page: int) -> Page:
        """Only its own layers' part."""
        read = self._ops.read
        return {name: read(stack[:, page]).copy() for name, (stack, _) in self._stacks.items()}

    def write(self, page: int, arrays: Page) -> None:
        """From the whole model's."""
        for name, (stack, own) in self._stacks.items():
            self._ops.write(arrays[name][own], stack[:, page])


def paged_bytes(mixers: Iterable[MixerSpec], kv_dtype: KvDtype) -> int:
    """Of one page."""
    arrays = (array for mixer in mixers for array in mixer.paged_arrays().values())
    return sum(PAGE_TOKENS // a.tokens_per_row * row_bytes(a.dims, kv_dtype) for a in arrays)


def mtp_hidden_bytes(spec: ModelSpec) -> int:
    """What an `MtpLayer` keeps on the host for each page."""
    return 4 * spec.mtp_dims * spec.mtp


def page_bytes(spec: ModelSpec, kv_dtype: KvDtype = "bf16") -> int:
    return paged_bytes(spec.mixers, kv_dtype) + mtp_hidden_bytes(spec)


def erase_from(spec: ModelSpec, page: Page, token: int) -> None:
    """Zero what a page holds of its tokens from this one on."""
    for name, stack in spec.page_stacks.items():
        page[name][:, token // stack.array.tokens_per_row :] = 0


def shift_back(spec: ModelSpec, page: Page, tokens: int) -> None:
    """Rotate a page's keys, in place, to `tokens` positions earlier."""
    for name, stack in spec.page_stacks.items():
        for keys in stack.array.keys:
            stored = kv.columns(page[name], keys.start, keys.stop)
            values = kv.read_values(stored)
            rotate_back(keys.rope, values.reshape(-1, keys.head_dims), tokens)
            kv.write_values(values, stored)
