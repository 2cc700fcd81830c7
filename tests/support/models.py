"""The test models as files, each made once, on first use."""

import copy
import json
import shutil
from functools import cache, lru_cache
from pathlib import Path

import torch

from tests.support.families import HYBRIDS, random_model
from tests.support.gguf_files import encode_weights, write_gguf
from tests.support.hybrid_files import write_hybrid_gguf
from tests.support.text import save_tokenizer
from tests.support.vision import VISION, save_vision_model, vision_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


class Models:
    """What it returns is shared between tests: copy before changing."""

    def __init__(self, root: Path) -> None:
        self._root = Path(root)
        self._random = cache(lambda name: (vision_model if name in VISION else random_model)(name))
        # A file and its reference are mostly asked for together.
        self._encoded = lru_cache(2)(lambda name, type: encode_weights(self._random(name), type))
        self.folder = cache(self._folder)
        self.gguf = cache(self._gguf)
        self.scaled = cache(self._scaled)

    def reference(self, family: str, type: str | None = None):
        """The float32 model; with a GGUF `type`, holding exactly the weights of that file."""
        if type is None:
            return self._random(family)
        model = copy.deepcopy(self.reference(family))
        state = model.state_dict()
        for name, weight in self._encoded(family, type).items():
            state[name].copy_(torch.from_numpy(weight.floats()))
        return model

    def _folder(self, family: str, dtype: str = "bfloat16", sharded: bool = False) -> Path:
        folder = self._root / f"{family}-{dtype}{'-sharded' * sharded}"
        if family == "v4.1":
            from tests.support import v41

            return v41.save(folder)
        if family in VISION:
            return save_vision_model(family, self.reference(family), folder)
        model = copy.deepcopy(self.reference(family)).to(getattr(torch, dtype))
        model.save_pretrained(folder, max_shard_size="4MB" if sharded else "1GB")
        save_tokenizer(folder)
        if family == "k2":
            _as_published_k2(folder / "config.json")
        return folder

    def _scaled(self, family: str, format: str):
        """A quantized folder, and the float32 model that holds exactly its weights."""
        from tests.support.scaled import quantize_folder

        folder = Path(shutil.copytree(self.folder(family), self._root / f"{family}-{format}"))
        return folder, quantize_folder(folder, format, copy.deepcopy(self.reference(family)))

    def _gguf(
        self, family: str, layout: str = "mainline", type: str = "BF16", split: bool = False
    ) -> Path:
        model = self.reference(family)
        self._root.mkdir(parents=True, exist_ok=True)
        if family in HYBRIDS:
            path = self._root / f"{family}-{layout}-{type}.gguf"
            return write_hybrid_gguf(path, model, type, older=layout == "legacy")
        return write_gguf(
            self._root / f"{family}-{layout}-{type}.gguf",
            model.config,
            self._encoded(family, type),
            layout,
            shard_tensors=16 * split,
        )


def _as_published_k2(path: Path) -> None:
    """Its own model type, and the spellings of transformers 4."""
    config = json.loads(path.read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = {"type": rope.pop("rope_type"), **rope}
    config |= {"model_type": "kimi_k2", "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    path.write_text(json.dumps(config))
