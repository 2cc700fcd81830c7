"""Images in the engine, with a stand-in tower whose embeddings tell the pictures apart."""

import random
import threading
import time
import zlib
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import pytest

from moeray.cluster.cache import blockfile
from moeray.cluster.cache.store import DiskStore
from moeray.kernels import kv
from moeray.workers.engine import encoder
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Image
from moeray.workers.engine.store import restorer
from moeray.workers.errors import ExpertsUnavailable, UserError
from moeray.workers.models import images
from tests.workers.engine.fakes import (
    Driver,
    FakeModel,
    Served,
    expected,
    prompt_of,
    request_of,
)
from tests.workers.engine.store.test_saving import FaultyStore, refuse
from tests.workers.engine.test_snapshots import RecurrentModel

PLACEHOLDER = 5


def meaning(pixels, tokens):
    return prompt_of(tokens, zlib.crc32(pixels))


class FakeTower:
    """A pixel is a token. Each piece takes `seconds` by the model's clock."""

    most_tokens = 400

    def __init__(self, model, pieces=3, seconds=0.0):
        self.model, self.pieces, self.seconds = model, pieces, seconds
        self.done = self.at_work = 0

    def identity(self):
        return b"tower"

    def encode(self, pixels, width, height):
        self.at_work += 1
        try:
            assert self.at_work == 1
            for _ in range(self.pieces):
                self.model.now += self.seconds
                self.done += 1
                yield
        finally:
            self.at_work -= 1
        if pixels == b"fails":
            raise MemoryError
        values = np.array(meaning(pixels, width * height), np.float32)[:, None]
        return values * np.nan if pixels == b"nan" else values


class Seeing:
    """A token with an embedding counts as the one that this holds."""

    def forward(self, spans):
        return super().forward([self._seen(span) for span in spans])

    def _seen(self, span):
        tokens = list(span.tokens)
        for first, embeddings in span.embeddings:
            for place, [value] in enumerate(kv.read_values(embeddings), first):
                if span.start <= place < span.stop:
                    tokens[place - span.start] = int(value)
        before = self._rows(span)[: span.start, 0].tolist()
        return replace(span, tokens=tokens, text=before)


class Plain(Seeing, FakeModel):
    pass


class Recurrent(Seeing, RecurrentModel):
    pass


def request_with(id, *parts, max_tokens=4, **fields):
    """A part is tokens, or an image's (pixels, tokens)."""
    prompt, found = [], []
    for part in parts:
        if isinstance(part, tuple):
            found.append(Image(len(prompt), 1, part[1], part[1], 1, part[0]))
            part = [PLACEHOLDER] * part[1]
        prompt += part
    return request_of(id, prompt, max_tokens, images=found, **fields)


def as_text(request):
    prompt = list(request.prompt)
    for image in request.images:
        prompt[image.start : image.stop] = meaning(image.pixels, image.tokens)
    return replace(request, prompt=prompt, images=())


class Viewer(Driver):
    def __init__(self, model=None, store=None, pieces=3, seconds=0.0, **options):
        model = model or Plain()
        self.tower = FakeTower(model, pieces, seconds)
        super().__init__(model, store, tower=self.tower, **options)

    @property
    def encoded(self):
        return self.stepper.stats().encoded_images

    def check(self, *requests):
        for request in requests:
            assert self.tokens(request.id) == expected(as_text(request))
        assert not getattr(self.model, "wrong", None)

    def ask(self, request):
        """Returns how many tokens were cached, and how many images encoded."""
        before = self.encoded
        self.run(request).check(request)
        self.stepper.save()
        while self.stepper.stats().unsaved_pages:
            time.sleep(0.001)
            self.stepper.save()
        return self.last(request.id).cached_tokens, self.encoded - before


def test_keys_change_from_the_page_in_which_an_image_begins():
    first = request_with("a", prompt_of(70), (b"cat", 120), [PLACEHOLDER] * 70)
    [image] = first.images

    def keys(tower=b"tower", **changes):
        changed = replace(image, digest=b"", **changes)
        return Job(replace(first, images=[changed]), 4096, None, tower).keys

    text = Job(replace(first, images=()), 4096, None, b"tower").keys
    assert text == Job(replace(first, images=()), 4096).keys
    others = keys(pixels=b"dog"), keys(rows=2, columns=60), keys(width=60, height=2), keys(start=71)
    chains = [text, keys(), keys(b"other"), *others]
    assert [len(set(column)) for column in zip(*chains, strict=True)] == [1, 7, 7, 7]


def test_keys_of_images_are_those_already_on_users_disks():
    job = Job(request_with("a", [1] * 10, (b"cat", 60)), 4096, None, b"tower")
    assert job.keys[0].hex()[:32] == "c2dbb46620abaf0148109a98fc873fcc"
    assert job.images_within(0, 64)[0][0].hex()[:32] == "bf8c16c5f23498efba3c4e11b4739737"


@pytest.mark.parametrize("model", [Plain, Recurrent])
@pytest.mark.parametrize("restarts", [False, True])
def test_two_pictures_of_one_size_share_only_what_precedes_them(tmp_path, model, restarts):
    viewer = Viewer(model(), DiskStore(tmp_path))
    cat, dog = (request_with(n, prompt_of(70), (n.encode(), 300), prompt_of(90)) for n in "cd")
    assert viewer.ask(cat) == (0, 1)
    viewer = Viewer(model(), DiskStore(tmp_path)) if restarts else viewer
    assert viewer.ask(dog) == (64 * (model is Plain), 1)
    assert viewer.ask(replace(cat, id="salted", cache_salt="other")) == (0, 1)
    assert expected(as_text(cat)) != expected(as_text(dog))


@pytest.mark.parametrize("model", [Plain, Recurrent])
def test_requests_that_arrive_together_encode_each_picture_once(model):
    names = [b"cat", b"cat", b"dog", b"cat"]
    requests = [request_with(str(n), [1], (p, 300), [2] * 9) for n, p in enumerate(names)]
    viewer = Viewer(model(layers=3)).run(*requests)
    viewer.check(*requests)
    assert viewer.encoded == 2 and viewer.model.computed < 3 * 310


@pytest.mark.parametrize("model", [Plain, Recurrent])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_follow_up_encodes_nothing_again_and_reuses_what_text_would(tmp_path, model, restarts):
    def start(name):
        return Viewer(model(pages=200, context=9000), DiskStore(tmp_path / name))

    rng, parts = random.Random(0), []
    viewer, reader = start("images"), start("text")
    for turn in range(10):
        parts += [prompt_of(rng.choice([3, 90]), turn), (bytes([turn]), rng.choice([20, 333])), [7]]
        if turn == 7:  # a thought is dropped, so all the later pictures are computed again
            del parts[2]
        request = request_with(str(turn), *parts)
        assert viewer.ask(request) == (reader.ask(as_text(request))[0], 1)
        parts.append(viewer.tokens(request.id))
        if restarts:
            viewer, reader = start("images"), start("text")


def test_pixels_are_asked_for_only_to_be_encoded():
    asked = []
    viewer = Viewer(pixels=lambda *a: asked.append(a[1].pixels) or encoder.own_pixels(*a))
    shots = [(bytes([n]), 40) for n in range(50)]
    viewer.ask(request_with("a", *shots[:49], [1]))
    assert viewer.ask(request_with("b", *shots, [1])) == (49 * 40 // 64 * 64, 1)
    assert asked == [pixels for pixels, _ in shots]


def test_a_step_waits_for_the_images_that_fill_it():
    viewer = Viewer()
    viewer.ask(request_with("a", [1] * 20, *[(bytes([n]), 64) for n in range(7)], max_tokens=1))
    assert viewer.model.steps == [[(0, 256)], [(256, 212)]]


def test_streams_keep_their_share_while_the_tower_works():
    viewer = Viewer(pieces=200, seconds=0.125)
    viewer.add(stream := request_of("stream", [1, 2], 300))
    viewer.step()
    viewer.add(request := request_with("a", [1], (b"cat", 20), [2]))
    while not viewer.encoded:
        viewer.step()
    assert len(viewer.tokens("stream")) == pytest.approx(200 / 3, abs=3)
    viewer.run().check(stream, request)


def test_a_shorter_prompt_passes_an_encoding_and_a_longer_one_waits():
    viewer = Viewer(pieces=50)
    viewer.add(request := request_with("a", [1], (b"cat", 300)))
    while viewer.tower.done < 5:
        viewer.step()
    viewer.add(request_of("short", prompt_of(100), 1))
    viewer.add(request_of("long", prompt_of(900, 1), 1))
    viewer.step()
    assert viewer.last("short").finish and viewer.tower.done == 5
    while not viewer.encoded:
        viewer.step()
    assert viewer.model.computed == 100
    viewer.run().check(request)


def test_a_short_prompt_behind_an_encoding_does_not_wait_for_a_longer_text():
    viewer = Viewer(pieces=50)
    viewer.add(long := request_with("long", (b"cat", 300), prompt_of(900)))
    while viewer.tower.done < 5:
        viewer.step()
    viewer.add(request_of("text", prompt_of(900, 1), 1))
    viewer.add(short := request_with("short", [1], (b"dog", 20)))
    while not viewer.tokens("short"):
        viewer.step()
    assert viewer.model.computed == 21
    viewer.run().check(long, short)


def test_a_cancel_stops_an_encoding_and_a_twin_starts_it_again():
    viewer = Viewer(pieces=50)
    job = viewer.add(request := request_with("a", [1], (b"cat", 30)))
    viewer.add(twin := replace(request, id="b"))
    while viewer.tower.done < 5:
        viewer.step()
    assert viewer.stepper.cancel(job)[0].finish == "cancelled"
    assert not viewer.tower.at_work
    viewer.run().check(twin)
    assert (viewer.tower.done, viewer.encoded) == (55, 1)


@pytest.mark.parametrize(
    ("pixels", "changes", "why"),
    [
        (b"fails", {}, "MemoryError"),
        (b"nan", {}, "NaN or infinite"),
        (b"dog", {"width": 29}, "29 tokens, but 30 placeholders"),
        (b"late", {}, "did not send its pixels"),
    ],
)
def test_a_failure_ends_only_its_request(monkeypatch, pixels, changes, why):
    monkeypatch.setattr(encoder, "PIXELS_SECONDS", 0)
    viewer = Viewer(
        pixels=lambda *a: Future() if a[1].pixels == b"late" else encoder.own_pixels(*a)
    )
    bad = request_with("bad", (b"cat", 30), (pixels, 30), [1])
    bad = replace(bad, images=[bad.images[0], replace(bad.images[1], **changes)])
    others = request_with("good", [1] * 99, (b"cow", 30)), request_of("text", [1, 2])
    viewer.run(bad, *others).check(*others)
    [end] = viewer.events["bad"]
    assert end.finish == "error" and "image at token 30" in end.error and why in end.error


def test_others_go_on_while_pixels_are_on_their_way():
    viewer = Viewer(pixels=lambda *_: late, pieces=1)
    late, request = Future(), request_with("a", [1], (b"cat", 30))
    viewer.add(request)
    viewer.add(other := request_of("text", prompt_of(500), 2))
    while len(viewer.tokens("text")) < 2:
        viewer.step()
    late.set_result(b"cat")
    viewer.run().check(request, other)


@pytest.mark.parametrize("fault", ["load", "save", "stuck", "damaged"])
def test_a_failing_store_only_costs_an_encoding(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(restorer, "PATIENCE_SECONDS", 0.05 if fault == "stuck" else 30)
    request, released = request_with("a", (b"cat", 20), (b"dog", 20), [1]), threading.Event()
    faults = {"match": released.wait} if fault == "stuck" else {fault: refuse}
    for _ in range(2):
        for path in blockfile.root_in(tmp_path).glob("*/*") if fault == "damaged" else ():
            path.write_bytes(path.read_bytes()[:-1])
        viewer = Viewer(store=FaultyStore(tmp_path, **faults))
        assert viewer.ask(request) == (0, 2)
    assert bool(viewer.stepper.stats().store_errors) == (fault != "damaged")
    released.set()


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_is_right_and_holds_no_more_than_planned(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(images, "FEWEST_HELD", 0)
    rng, kind = random.Random(seed), [Plain, Recurrent][seed % 2]
    model = kind(pages=45, context=2800, step_tokens=100, layers=rng.choice([1, 3]))
    viewer = Viewer(model, DiskStore(tmp_path) if seed % 3 else None, seconds=0.1)

    def lose_experts(*_):
        if rng.random() < 0.03 and kind is Plain:
            raise ExpertsUnavailable("gone")

    model.after_step = lose_experts
    pictures = [(bytes([n]), rng.choice([1, 64, 150, 400])) for n in range(8)]
    pieces, requests, jobs = [*pictures, *(prompt_of(n, n) for n in (1, 30, 200))], [], []
    while len(requests) < 14 or viewer.stepper.busy:
        if len(requests) < 14 and rng.random() < 0.1:
            parts = [*pieces[: rng.randrange(3)], *rng.choices(pieces, k=rng.randint(1, 4))]
            requests.append(request_with(str(len(jobs)), *parts, max_tokens=rng.choice([1, 80])))
            jobs.append(viewer.add(requests[-1]))
        if jobs and rng.random() < 0.005:
            for event in viewer.stepper.cancel(rng.choice(jobs)):
                viewer.events[event.request_id].append(event)
        viewer.step()
        viewer.check_accounting()
        assert sum(map(len, viewer.stepper._encoder._held.values())) <= 100 + 2 * 400
    viewer.check(*(r for r in requests if viewer.last(r.id).finish != "cancelled"))
    assert not viewer.tower.at_work


def test_a_preempted_request_encodes_nothing_again():
    viewer = Viewer(Plain(pages=8))
    requests = [request_with(n, [1], (n.encode(), 180), max_tokens=200) for n in "ab"]
    viewer.run(*requests).check(*requests)
    assert viewer.stepper.stats().preemptions and viewer.encoded == 2


def test_a_job_that_loses_its_paused_step_waits_for_its_images_to_be_reviewed():
    viewer, request = Viewer(Plain(layers=3)), request_with("a", [1] * 40, (b"cat", 30))
    scheduler = viewer.stepper.scheduler
    viewer.add(request)
    mate = viewer.add(request_of("mate", prompt_of(90)))
    while not scheduler.paused:
        viewer.step()
    assert len(scheduler.paused[0].chunks) == 2
    scheduler._preempt(mate)  # as planning does when a stream needs a page
    assert scheduler.plan() is None
    viewer.run().check(request)


def test_prompt_logprobs_follow_the_pixels():
    request = request_with("a", [1], (b"cat", 70), prompt_of(9), scores_prompt=True)
    seen, read = (
        [score for event in Viewer().run(r).events["a"] for score in event.prompt_scores]
        for r in (request, as_text(request))
    )
    assert len(seen) == 79 and seen[70:] == read[70:]


def test_a_request_with_images_is_never_shifted():
    model = Plain(context=256)
    served = Served(model, tower=FakeTower(model), context_shift=0)
    request = request_with("a", [1], (b"cat", 199), max_tokens=100)
    events = served.ask(request)
    assert [event.token for event in events] == expected(as_text(request))[:56]
    assert events[-1].finish == "length"
    with pytest.raises(UserError, match="context holds 256"):
        served.engine.submit(request_with("b", [1], (b"cat", 300)))
    served.close()


def test_images_that_cannot_be_placed_are_refused():
    model = Plain()
    blind, served = Served(), Served(model, tower=FakeTower(model))
    request = request_with("a", (b"cat", 30), (b"dog", 30))
    cat, dog = request.images
    with pytest.raises(UserError, match="no vision tower"):
        blind.engine.submit(request)
    for changes, why in [
        ({"start": 29}, "overlaps"),
        ({"start": 31}, "outside"),
        ({"rows": 0}, "0 tokens"),
        ({"rows": 14}, "Use 1 to 400"),
    ]:
        with pytest.raises(UserError, match=f"Image 2 .*{why}"):
            served.engine.submit(replace(request, images=[cat, replace(dog, **changes)]))
    blind.close()
    served.close()
