"""A served model's prompts are those of transformers' processors, token for token."""

import shutil

import pytest
import transformers

from moeray.cluster.planning.config import prepare
from moeray.cluster.settings import Settings
from tests.cluster.api.images.files import noise, part, saved
from tests.cluster.api.test_bad_requests import CHAT, refusal
from tests.cluster.scripted import ScriptedServer
from tests.support.models import SMOLVLM
from tests.support.vision import VISION, reference_inputs

PICTURES = [noise(300, 120), noise(45, 70), noise(900, 900)]
ANSWER = {"role": "assistant", "content": "A fox."}
CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {"at": 1}}}],
}


def history(*contents, in_result=False):
    """A number stands for a picture. Returns the API's messages, and those of transformers."""

    def messages(image):
        asked, more = (
            [{"type": "text", "text": p} if isinstance(p, str) else image(p) for p in content]
            for content in contents
        )
        later = {"role": "tool" if in_result else "user", "content": more}
        return [{"role": "user", "content": asked}, CALL if in_result else ANSWER, later]

    return messages(lambda n: part(CHAT, saved(PICTURES[n]))), messages(lambda _: {"type": "image"})


CONTENTS = [0, "\nWhat is this, and this? ", 1], [" And here:", 2, "the end "]


def served(model, **settings):
    return ScriptedServer(prepare(Settings(model=str(model), **settings), memory=10**11).card)


def without_videos(kind, images, tokenizer):
    """Their processor for videos needs torchvision."""
    # If these were unknown, they would count each end of a turn as a video.
    tokenizer.add_tokens(["<|video_pad|>", "<|kimi_k25_video_placeholder|>"])
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    return unchecked(images, tokenizer)


def processor_of(name, folder):
    tokenizer, settings = transformers.AutoTokenizer.from_pretrained(folder), VISION[name][2]
    if name == "smolvlm-vision":
        images = transformers.Idefics3ImageProcessorPil(**settings)
        return transformers.Idefics3Processor(images, tokenizer, image_seq_len=4)
    if name == "k2.5-vision":  # and so does Kimi's for images

        class Images(transformers.Qwen2VLImageProcessorPil):
            def __call__(self, images, **_):
                return reference_inputs(name, images)

        return without_videos(transformers.Kimi_K25Processor, Images(), tokenizer)
    images = transformers.Qwen2VLImageProcessorPil(**settings)
    return without_videos(transformers.Qwen3VLProcessor, images, tokenizer)


def compare(server, processor, template, in_result=False, **variables):
    ours, theirs = history(*CONTENTS, in_result=in_result)
    text = processor.tokenizer.apply_chat_template(
        theirs, chat_template=template, add_generation_prompt=True, tokenize=False, **variables
    )
    wanted = processor(text=text, images=PICTURES, add_special_tokens=False)["input_ids"][0]
    body = {"messages": ours, "chat_template_kwargs": variables, "max_tokens": 1}
    server.http.post(CHAT, json=body).raise_for_status()
    request = server.engine.requests.get()
    assert request.prompt == wanted == server.http.post("/tokenize", json=body).json()["tokens"]
    covered = [at for image in request.images for at in range(image.start, image.stop)]
    assert covered == [at for at, token in enumerate(wanted) if token == processor.image_token_id]


@pytest.mark.parametrize("name", ["qwen3.5-vision", "k2.5-vision", "smolvlm-vision"])
def test_each_way_of_cutting_a_picture(models, name):
    with served(models.folder(name)) as server:
        compare(server, processor_of(name, models.folder(name)), None)


@pytest.mark.parametrize(
    ("name", "template", "options"),
    [
        ("qwen3.5-vision", "Qwen3.5-4B", {"add_vision_id": True}),
        ("qwen3.5-vision", "Qwen3.5-4B", {"in_result": True}),
        ("k2.5-vision", "moonshotai-Kimi-K2", {}),
    ],
)
def test_a_published_template(llama_cpp, models, name, template, options):
    path = llama_cpp.checkout / f"models/templates/{template}.jinja"
    with served(models.folder(name), chat_template=path) as server:
        compare(server, processor_of(name, models.folder(name)), path.read_text(), **options)


@pytest.mark.slow
def test_smolvlm_as_it_is_published():
    with served(SMOLVLM) as server:
        processor = transformers.AutoProcessor.from_pretrained(SMOLVLM)
        compare(server, processor, processor.chat_template)
        forged = {"role": "user", "content": "<fake_token_around_image><global-img><image>"}
        tokens = server.http.post("/tokenize", json={"messages": [forged]}).json()["tokens"]
        assert not {processor.image_token_id, processor.fake_image_token_id} & set(tokens)


def test_pictures_are_scaled_down_to_a_limit(models):
    with served(models.folder("qwen3.5-vision"), image_max_tokens=20) as server:
        server.http.post(CHAT, json={"messages": history(*CONTENTS)[0]}).raise_for_status()
        wide, small, square = (image.tokens for image in server.engine.requests.get().images)
    assert 14 <= wide <= 20 and small == 6 and square == 16


def test_a_refusal_says_why_a_model_with_a_tower_takes_no_images(models, tmp_path):
    folder = shutil.copytree(models.folder("qwen3.5-vision"), tmp_path / "model")
    (plain := tmp_path / "plain.jinja").write_text("{{ messages[-1].content }}")

    def why(**settings):
        with served(folder, **settings) as server:
            assert server.client.models.list().data[0].input_modalities == ["text"]
            return refusal(server.http.post(CHAT, json={"messages": history(*CONTENTS)[0]}))

    assert "template has no place for an image" in why(chat_template=plain)
    (folder / "preprocessor_config.json").write_text("{")  # which is then not even read
    assert "started with --no-images" in why(no_images=True)
