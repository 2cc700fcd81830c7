"""Small seeded random models with vision towers, and transformers' way to prepare pictures."""

import ast
import copy
import json
import math
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from moeray.workers.vision.tiles import tiles
from tests.support.families import random_model
from tests.support.text import EOS, make_tokenizer, save_tokenizer

# As in the published towers, a head has 72 values, and the feed-forward's width is no multiple
# of 32.
_SIZES = {"hidden_size": 288, "intermediate_size": 208}
COLOURS = {"image_mean": [0.5, 0.4, 0.6], "image_std": [0.5, 0.3, 0.4]}
_QWEN_TOWER = _SIZES | {"depth": 2, "num_heads": 4, "num_position_embeddings": 36}
_QWEN_PROCESSOR = COLOURS | {
    "patch_size": 16,
    "size": {"shortest_edge": 64**2, "longest_edge": 512**2},
}
_QWEN_MARKERS = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
_TILE = 64
# By name: the language model, what the template writes for a picture, the processor's settings.
VISION = {
    "qwen3.5-vision": ("qwen3.5", _QWEN_MARKERS, _QWEN_PROCESSOR),
    "flash-next-vision": ("flash-next", _QWEN_MARKERS, _QWEN_PROCESSOR),
    "k2.5-vision": (
        "k2",
        ("<|media_begin|>", "<|media_pad|>", "<|media_end|>"),
        {"media_proc_cfg": COLOURS | {"in_patch_limit": 1024, "patch_limit_on_one_side": 512}},
    ),
    "smolvlm-vision": (
        "llama",
        ("", "<image>", ""),
        COLOURS | {"size": {"longest_edge": 2 * _TILE}, "max_image_size": {"longest_edge": _TILE}},
    ),
}
_TILE_MARKERS = [
    "<fake_token_around_image>",
    "<global-img>",
    *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)),
]
_TEMPLATE = (
    "{{ bos_token }}"
    "{% for message in messages %}<|turn|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}IMAGE{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def vision_tokenizer(name):
    tokenizer, markers = make_tokenizer(), VISION[name][1]
    tokenizer.add_special_tokens([*filter(None, markers), *([] if markers[0] else _TILE_MARKERS)])
    return tokenizer


def placeholder_id(name):
    return vision_tokenizer(name).token_to_id(VISION[name][1][1])


def _config(name, text):
    shared = {
        "text_config": text.to_dict(),
        "image_token_id": placeholder_id(name),
        "tie_word_embeddings": False,
    }
    layers = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 4}
    if name == "smolvlm-vision":
        shared["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
        tower = layers | {"hidden_size": 256, "image_size": _TILE, "patch_size": 8}
        return transformers.Idefics3Config(
            vision_config=tower, scale_factor=4, pad_token_id=0, **shared
        )
    if name == "k2.5-vision":
        # With fewer layers, llama.cpp's converter has no name for the merger's last matrix.
        tower = layers | {"num_hidden_layers": 3, "pos_emb_height": 6, "pos_emb_width": 6}
        return transformers.Kimi_K25Config(
            vision_config=tower, projection_hidden_size=_SIZES["hidden_size"], **shared
        )
    start = shared["image_token_id"] - 1
    return transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        vision_config=_QWEN_TOWER | {"out_hidden_size": text.hidden_size},
        vision_start_token_id=start,
        vision_end_token_id=start + 2,
        **shared,
    )


def vision_model(name):
    """In float32, with weights that are exact in bfloat16."""
    text = random_model(VISION[name][0], vocab_size=vision_tokenizer(name).get_vocab_size())
    config = _config(name, text.config)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    model.eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(1)
    for key, weight in sorted(model.named_parameters()):
        if "language_model" in key or "text_model" in key or "lm_head" in key:
            continue
        values = torch.randn(weight.shape, generator=generator)
        if key.endswith("bias"):
            values *= 0.2
        elif weight.ndim == 1:
            values = 1 + 0.2 * values
        elif "pos" not in key:
            values *= weight[0].numel() ** -0.5
        if key.endswith(("qkv.weight", "q_proj.weight", "k_proj.weight")):
            values *= 1.5  # so that a patch attends to few others
        weight.copy_(values.bfloat16())
    model.get_decoder().load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


def save_vision_model(name, model, folder):
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    vision_tokenizer(name).save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["unk_token"] = settings["pad_token"] = EOS  # or transformers adds Qwen's own
    settings["chat_template"] = _TEMPLATE.replace("IMAGE", "".join(VISION[name][1]))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(VISION[name][2]))
    if name == "k2.5-vision":
        _as_published_kimi(folder)
    return folder


def _as_published_kimi(folder):
    """transformers saves some names of its own."""
    renames = (
        ("model.blocks", "model.layers"),
        ("model.mm_projector", "mm_projector"),
        ("encoder.patch_embed", "patch_embed"),
    )
    tensors = load_file(folder / "model.safetensors")
    for old, new in renames:
        tensors = {key.replace(old, new): tensor for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    own = config["vision_config"]
    sizes = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    config["architectures"] = ["KimiK25ForConditionalGeneration"]
    config["vision_config"] = {
        **{f"vt_{key}": own[key] for key in sizes},
        **{f"init_{key}": own[key] for key in ("pos_emb_height", "pos_emb_width")},
        **{key: own[key] for key in ("patch_size", "merge_kernel_size")},
    }
    (folder / "config.json").write_text(json.dumps(config))


def picture(width, height, seed=0):
    """Blotches under noise, so that both a wrong place and a wrong filter show."""
    rng = np.random.default_rng(seed)
    blotches = Image.fromarray(rng.integers(0, 200, (5, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blotches) + rng.integers(0, 56, (height, width, 3), np.uint8))


@cache
def kimi_resize():
    """transformers' own function. Its module needs torchvision, so it is taken from the source."""
    source = Path(transformers.__file__).parent / "models/kimi_k25/image_processing_kimi_k25.py"
    nodes = ast.parse(source.read_text()).body
    body = [node for node in nodes if getattr(node, "name", "") == "navit_resize"]
    exec(compile(ast.Module(body, []), source, "exec"), scope := {"math": math})
    return scope["navit_resize"]


def _kimi_inputs(pictures, settings):
    """The steps of its processor, in torch. That resizes as Pillow does, but for rounding."""
    mean, deviation = (torch.tensor(settings[key])[:, None, None] for key in COLOURS)
    limits = settings["in_patch_limit"], settings["patch_limit_on_one_side"]
    patches, grids = [], []
    for each in pictures:
        size, (height, width) = kimi_resize()(each.height, each.width, 14, 2, *limits)
        pixels = torch.tensor(np.asarray(each)).permute(2, 0, 1)[None]
        pixels = torch.nn.functional.interpolate(pixels, size, mode="bicubic", antialias=True)[0]
        pixels = torch.nn.functional.pad(pixels, (0, width - size[1], 0, height - size[0]))
        pixels = ((pixels / 255 - mean) / deviation).reshape(3, height // 14, 14, width // 14, 14)
        patches.append(pixels.permute(1, 3, 0, 2, 4).flatten(0, 1))
        grids.append([1, height // 14, width // 14])
    return {"pixel_values": torch.cat(patches), "image_grid_thw": torch.tensor(grids)}


def reference_inputs(name, pictures):
    """What the model's `forward` takes for the pictures of one prompt."""
    settings = VISION[name][2]
    if name == "k2.5-vision":
        return _kimi_inputs(pictures, settings["media_proc_cfg"])
    if name == "smolvlm-vision":
        processor = transformers.Idefics3ImageProcessorPil(**settings)
        return dict(processor([pictures], return_tensors="pt"))
    return dict(transformers.Qwen2VLImageProcessorPil(**settings)(pictures, return_tensors="pt"))


def reference_embeddings(name, model, image):
    features = model.model.get_image_features(**reference_inputs(name, [image])).pooler_output
    return torch.cat(list(features)).numpy()


def finished(work):
    """What a generator returns."""
    while True:
        try:
            next(work)
        except StopIteration as done:
            return done.value


def embeddings(tower, image):
    """moeray's, for all the tiles of a picture."""
    own = tiles(tower.spec, image).tiles
    return np.concatenate([finished(tower.encode(t.pixels, t.width, t.height)) for t in own])


def error(found, expected):
    """The worst token's, as a share of a token's length."""
    assert found.shape == expected.shape
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
