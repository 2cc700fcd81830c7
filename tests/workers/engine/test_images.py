"""From pictures to logprobs, against transformers and its processors."""

import shutil
import time
from dataclasses import replace

import pytest
import torch
import transformers

from moeray.cluster.cache.store import DiskStore
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.hub import resolve
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.load import load_drafters, open_tower
from moeray.workers.models.rope import RotaryEmbedding
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan
from moeray.workers.speculation import draft_model
from moeray.workers.speculation.ngram import NgramDrafter
from tests.support.models import SMOLVLM
from tests.support.oracle import assert_right, random_tokens
from tests.support.running import load, make_threads
from tests.support.seeing import logits_of, picture_request
from tests.support.vision import VISION, picture, placeholder_id, reference_inputs, vision_tokenizer
from tests.workers.engine.drafts.drafters import eager
from tests.workers.engine.fakes import Driver, request_of

WIDE, TALL, SMALL, LARGE = (
    picture(333, 170),
    picture(120, 290, 1),
    picture(30, 30),
    picture(700, 600),
)
# Positions move this model so little that the usual limits would pass it without M-RoPE.
TIGHTER = {"flash-next-vision": (0.003, 0.015)}


def text(count, seed=0):
    return random_tokens(count, 200, seed)


class Worker:
    def __init__(self, path, step_tokens=256, invariant=False, pages=40, overlap=False):
        self.checkpoint = open_checkpoint(path)[0]
        self.plan = Plan(Capacity(pages, 2048, step_tokens, step_logits=step_tokens))
        self.threads = ThreadPool(make_threads().cpus, None, invariant)
        self.model = load(self.checkpoint, self.threads, self.plan.capacity, overlap=overlap)
        self.tower = open_tower(self.model, self.checkpoint, self.plan, self.threads)

    def request(self, name, *parts, id="a", max_tokens=12, **fields):
        def encode(text):
            return vision_tokenizer(name).encode(text, add_special_tokens=False).ids

        vision = self.checkpoint.spec.vision
        return picture_request(id, vision, encode, parts, max_tokens, **fields)

    def run(self, *requests, store=None, drafter=None):
        options = {"store": store, "tower": self.tower}
        driver = eager(drafter, self.model, **options) if drafter else Driver(self.model, **options)
        driver.run(*requests).stepper.close(time.monotonic() + 30)
        return driver


def scores(driver, id="a"):
    """The likeliest tokens at each position that was scored or generated."""
    events = driver.events[id]
    prompt = [top for event in events for _, top in event.prompt_scores]
    return prompt + [event.top_logprobs for event in events if event.token is not None]


def expected_logprobs(model, tokens, inputs):
    with torch.inference_mode():
        return model(torch.tensor([tokens]), **inputs).logits[0].log_softmax(-1).numpy()


def compare(models, name, worker, *parts):
    request = worker.request(name, *parts, scores_prompt=True)
    driver = worker.run(request)
    tokens = [*request.prompt, *driver.tokens("a")[:-1]]
    inputs = reference_inputs(name, [part for part in parts if not isinstance(part, list)])
    if any(rope.sections for mixer in worker.model.spec.mixers for rope in mixer.ropes()):
        inputs["mm_token_type_ids"] = (torch.tensor([tokens]) == placeholder_id(name)).int()
    expected = expected_logprobs(models.reference(name), tokens, inputs)
    found = logits_of(scores(driver), expected.shape[1])
    limits = TIGHTER.get(name, ())
    assert_right(expected, found, *limits)
    after = request.images[-1].stop  # or the images' many rows could hide these
    assert_right(expected[after:], found[after:], *limits)


@pytest.mark.parametrize("name", VISION)
@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ([text(5), SMALL, text(30)], {}),
        ([LARGE, text(30)], {"overlap": True}),
        ([text(37), WIDE, text(3, 1), TALL, text(40, 2)], {"step_tokens": 43}),
    ],
    ids=["small", "scaled down, in two halves", "two, cut by chunks"],
)
def test_logprobs_are_those_of_transformers(models, name, parts, options):
    compare(models, name, Worker(models.folder(name), **options), *parts)


def test_an_index_key_turned_by_its_groups_last_token_would_show(models, monkeypatch):
    """The subtlest fault of positions. In text, that is the first token's plus a constant."""
    right, name = RotaryEmbedding.cos_sin, "flash-next-vision"

    def wrong(rope, places, locate):
        return right(rope, places, lambda lagging: locate(lagging + rope._lag) - rope._lag)

    monkeypatch.setattr(RotaryEmbedding, "cos_sin", wrong)
    with pytest.raises(AssertionError, match="errors"):
        compare(models, name, Worker(models.folder(name)), text(37), WIDE, text(40))


@pytest.mark.parametrize("name", VISION)
def test_deterministic_mode_gives_the_same_bits_on_every_path(models, name, tmp_path, monkeypatch):
    monkeypatch.setattr(draft_model, "CATCH_UP_SHARE", 1e9)

    def start(**options):
        return Worker(models.folder(name), invariant=True, **options)

    worker, phrase = start(), text(9, 3)
    parts = text(190), WIDE, phrase * 3, TALL, phrase
    request = worker.request(name, *parts, max_tokens=70)
    plain = scores(worker.run(request, store=DiskStore(tmp_path)))
    for step_tokens in (17, 100):
        assert scores(start(step_tokens=step_tokens).run(request)) == plain

    restored = start().run(request, store=DiskStore(tmp_path))
    assert restored.last("a").cached_tokens > request.images[0].start
    assert scores(restored) == plain and not restored.stepper.stats().encoded_images

    other = worker.request(name, text(3), TALL, text(20), id="b", max_tokens=200)
    tight = start(pages=(len(request.prompt) + len(other.prompt)) // 64 + 2).run(other, request)
    assert scores(tight) == plain and tight.stepper.stats().preemptions

    draft = open_checkpoint(models.folder(name))[0]
    drafters = [NgramDrafter()]
    if not draft.spec.has_sequence_state:
        drafters.append(load_drafters(worker.model, draft, worker.plan, worker.threads)[1])
    for drafter in drafters:
        drafted = worker.run(request, drafter=drafter)
        assert scores(drafted) == plain and drafted.stepper.stats().drafts


def test_a_prompt_may_end_in_an_image_beside_a_stream_of_text(models):
    worker = Worker(models.folder(name := "qwen3.5-vision"), invariant=True)
    request = worker.request(name, text(2), picture(32 * 9, 32 * 7))
    assert len(request.prompt) == 65
    stream = request_of("text", text(9), 30, sampling=request.sampling)
    alone = [scores(worker.run(each), each.id) for each in (request, stream)]
    driver = Driver(worker.model, tower=worker.tower).run(request, stream)
    driver.run(replace(request, id="again"))
    assert [scores(driver, id) for id in ("a", "text", "again")] == [*alone, alone[0]]


def test_the_tower_is_not_read_until_an_image_comes_and_a_changed_file_is_named(models, tmp_path):
    folder = shutil.copytree(models.folder(name := "smolvlm-vision"), tmp_path / "model")
    worker = Worker(folder)
    worker.run(request_of("text", text(9)))
    (folder / "model.safetensors").write_bytes(b"another model")
    driver = worker.run(worker.request(name, SMALL, text(3)), request_of("text", text(9)))
    assert "model.safetensors has changed since" in driver.last("a").error
    assert driver.last("text").finish == "length"


@pytest.mark.slow
def test_smolvlm_has_the_logprobs_of_transformers():
    folder = resolve(SMOLVLM)
    processor = transformers.Idefics3ImageProcessorPil.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    worker, pictures = Worker(folder, step_tokens=100), [picture(900, 150)]
    question = "Describe the picture at length.<end_of_utterance>\nAssistant:"
    parts = encode("<|im_start|>User:"), *pictures, encode(question)
    request = picture_request("a", worker.checkpoint.spec.vision, encode, parts, 40)
    driver = worker.run(request)
    tokens = [*request.prompt, *driver.tokens("a")[:-1]]
    expected = expected_logprobs(model, tokens, processor([pictures], return_tensors="pt"))[-40:]
    assert_right(expected, logits_of(scores(driver), expected.shape[1]))
