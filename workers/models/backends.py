"""Which kernels a loaded model's attention runs in."""

from moeray.kernels.gpu.backend import Backend
from moeray.workers.models.decoder import Decoder
from moeray.workers.models.split import SplitModel


def attention_backends(model: Decoder | SplitModel) -> tuple[Backend, ...]:
    """Those of its cards. A CPU has no choice to make."""
    parts = model.parts if isinstance(model, SplitModel) else ()
    found = (
        maker.backend(kind, model.capacity.kv_dtype)
        for part in parts
        if (maker := getattr(part.ops, "attention", None))
        for kind in model.spec.attention_kinds
    )
    return tuple(dict.fromkeys(found))
