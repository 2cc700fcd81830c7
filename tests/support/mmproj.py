"""SmolVLM's kind of GGUF and mmproj file, for tests that run without llama.cpp's converter."""

import gguf

from tests.support.families import random_model
from tests.support.gguf_files import encode_weights, write_gguf
from tests.support.vision import COLOURS, vision_tokenizer

NAME = "smolvlm-vision"


def write_text_model(path):
    tokenizer = vision_tokenizer(NAME)
    model = random_model("llama", vocab_size=tokenizer.get_vocab_size())

    def add_markers(writer, _):
        tokens, types = (writer.kv_data[0][f"tokenizer.ggml.{k}"] for k in ("tokens", "token_type"))
        for index in range(len(tokens.value), tokenizer.get_vocab_size()):
            tokens.value.append(tokenizer.id_to_token(index))
            types.value.append(gguf.TokenType.CONTROL)

    return write_gguf(path, model.config, encode_weights(model, "BF16"), edit=add_markers)


def write_mmproj(path, model, keys=(), swapped=False):
    """The first such files had the feed-forward's two matrices under each other's names."""
    own, writer = model.config.vision_config, gguf.GGUFWriter(path, "clip")
    settings = {
        "projector_type": "idefics3",
        "vision.projection_dim": model.config.text_config.hidden_size,
        "vision.image_size": own.image_size,
        "vision.preproc_image_size": 2 * own.image_size,
        "vision.patch_size": own.patch_size,
        "vision.embedding_length": own.hidden_size,
        "vision.feed_forward_length": own.intermediate_size,
        "vision.block_count": own.num_hidden_layers,
        "vision.attention.head_count": own.num_attention_heads,
        "vision.projector.scale_factor": model.config.scale_factor,
        **{f"vision.{key}": values for key, values in COLOURS.items()},
    }
    for key, value in (settings | dict(keys)).items():
        writer.add_key_value(f"clip.{key}", value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, own.num_hidden_layers)
    for key, weight in model.state_dict().items():
        if "vision_model" in key or "connector" in key:
            name = names.get_name(key, (".weight", ".bias"))
            if swapped:
                name = (
                    name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")
                )
            writer.add_tensor(name, weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
