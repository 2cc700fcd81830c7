"""An engine that says what it is told to, behind the real link and the real HTTP server."""

import threading
import time
from queue import SimpleQueue

import anthropic
import httpx
import openai
from tokenizers import Tokenizer

from moeray.cluster.api.app import create_app
from moeray.cluster.api.http.access import Access
from moeray.cluster.api.http.listener import listen
from moeray.cluster.api.http.server import HttpServer
from moeray.cluster.api.model import ModelCard
from moeray.cluster.channels.link_client import LinkClient
from moeray.cluster.channels.link_server import LinkServer
from moeray.cluster.placement import Member
from moeray.cluster.status import Report, Status
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.messages import Event
from moeray.workers.errors import UserError
from tests.support.text import BOS, EOS, TEMPLATE, make_tokenizer

TOKENIZER = make_tokenizer()
EOS_ID = TOKENIZER.token_to_id(EOS)
CARD = ModelCard(
    name='org/modèle "1"',
    context=512,
    vocab_size=TOKENIZER.get_vocab_size() + 2,
    vocabulary=Vocabulary(
        TOKENIZER.to_str(),
        TEMPLATE,
        {"bos_token": BOS, "eos_token": EOS},
        prefix_ids=(0,),
        stop_ids=frozenset([EOS_ID]),
        sampling={"temperature": 0.6, "top_p": 0.95},
    ),
)


def tokens_of(text):
    return TOKENIZER.encode(text).ids


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


class ScriptedEngine:
    """After its script, a request stays open unless `failure` ends it.

    It reports one cached token, and scores each prompt token with minus its position.
    """

    def __init__(self, emit, tokenizer=TOKENIZER):
        self.emit, self._tokenizer = emit, tokenizer
        self.reset()

    def reset(self):
        self.say("hello world")
        self.refusal = self.failure = None
        self.requests, self.cancelled = SimpleQueue(), SimpleQueue()
        self._open = set()

    def say(self, text, ends=True):
        self.script = self._tokenizer.encode(text).ids + [EOS_ID] * ends

    def submit(self, request):
        if self.refusal:
            raise self.refusal
        self.requests.put(request)
        if request.scores_prompt or request.reports_progress:
            scored = range(1, len(request.prompt) if request.scores_prompt else 0)
            scores = [(-float(at), [(0, -0.25)]) for at in scored]
            self.emit([Event(request.id, cached_tokens=1, computed=2, prompt_scores=scores)])
        if request.max_tokens == 0:
            return self.emit([Event(request.id, finish="length", cached_tokens=1)])
        for count, token in enumerate(self.script, 1):
            finish = "length" if count == request.max_tokens else None
            finish = "stop" if token in request.stop_tokens else finish
            wanted = request.sampling.logprobs
            top = [(token + rank, -0.5 - rank) for rank in range(wanted or 0)]
            self.emit([Event(request.id, token, finish, 1, None if wanted is None else -0.5, top)])
            if finish:
                return
        if self.failure:
            self.emit([Event(request.id, finish=self.failure, error="It broke.")])
        else:
            self._open.add(request.id)

    def cancel(self, request_id):
        if request_id in self._open:
            self._open.remove(request_id)
            self.emit([Event(request_id, finish="cancelled")])
            self.cancelled.put(request_id)


class ScriptedServer:
    placement_version = 1

    def __init__(self, card=CARD, api_key=None, **options):
        self.name = card.name
        self.tokenizer = Tokenizer.from_str(card.vocabulary.tokenizer_json)
        self._worker = LinkServer("127.0.0.1", "attention-0", coalesce=0)
        self.engine = ScriptedEngine(self._worker.emit, self.tokenizer)
        self._worker.start(self.engine)
        self._link = None
        self.reset()
        listener = listen("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30)
        self.client = openai_client(self.url, api_key or "none")
        self.anthropic = anthropic_client(self.url, api_key or "none")
        options.setdefault("access", Access(api_key))
        self._server = HttpServer(create_app(card, self, **options))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join(10)
        self._worker.close()

    def reset(self):
        self.engine.reset()
        roles = ("router", "attention", "expert", "cache")
        self.statuses = {role: Status("ready", pid) for pid, role in enumerate(roles)}

    def prompt(self):
        """That of the oldest request not yet looked at, with its markers."""
        tokens = self.engine.requests.get(timeout=30).prompt
        return self.tokenizer.decode(tokens, skip_special_tokens=False)

    async def open(self, request, live, session=""):
        self.session = session
        self._link = self._link or await LinkClient.connect(self._worker.address)
        return await self._link.open(request, live)

    async def call(self, role, method, *args):
        raise UserError(f"There is no {role} worker behind this server.")

    def reports(self):
        return [Report(Member(role=role), s, {"steps": 3}) for role, s in self.statuses.items()]

    async def measure(self):
        return self.reports()


def openai_client(url, key):
    http = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=http)


def anthropic_client(url, key):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, http_client=http)
