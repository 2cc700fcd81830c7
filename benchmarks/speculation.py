"""Decode speed with speculation and without, on file edits and on free prose.

engine    in one process. The two take turns every 32 tokens, so they share the machine's noise.
servers   running OpenAI-compatible servers, which take turns at each prompt. No prompt is sent
          twice, since some servers draft from earlier requests.
steps     what a step of 2 to 16 tokens costs, in steps of one.
search    what a look-up of n-grams costs in a long context of source code.

The files to edit are functions of Python's standard library.
"""

import argparse
import colorsys
import difflib
import inspect
import json
import queue
import sched
import shlex
import statistics
import string
import textwrap
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import httpx

from moeray.cluster.text import ChatTemplate, Tokenizer
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.drafts.drafter import Drafter
from moeray.workers.engine.job import Job
from moeray.workers.engine.messages import Request, Sampling
from moeray.workers.engine.sampling import Sampler
from moeray.workers.engine.stepper import Stepper
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity, Span
from moeray.workers.planning.plan import Plan
from moeray.workers.speculation.draft_model import ModelDrafter
from moeray.workers.speculation.ngram import NgramDrafter
from tests.support.running import make_threads

EDITS = [
    (queue.Queue.put, "Rename `endtime` to `deadline`."),
    (colorsys.hsv_to_rgb, "Add type hints, and rename `f` to `fraction`."),
    (string.Template.substitute, "Rename `mapping` to `values` and `mo` to `match`."),
    (sched.scheduler.run, "Rename `q` to `events`."),
    (shlex.shlex.get_token, "Remove the debugging prints."),
    (difflib.get_close_matches, "Change the default cutoff to 0.8."),
]
TOPICS = [
    "Write a short story about a lighthouse keeper who finds a letter.",
    "Explain why the seasons change, for a curious child.",
    "Write an essay on how the printing press changed Europe.",
    "Describe a walk through a market in a city you admire.",
    "What should someone think about before adopting a dog?",
    "Write a letter to a friend about learning to cook.",
]
EDIT = "```python\n{}```\n\n{} Reply with all of the edited code."
SOURCES = [(inspect.getsource(code), change) for code, change in EDITS]
WORKLOADS = {
    "file edits": [EDIT.format(textwrap.dedent(source), change) for source, change in SOURCES],
    # A method without its class comes back further left, so no line is an exact copy.
    "edits that re-indent": [EDIT.format(*edit) for edit in SOURCES if edit[0].startswith(" ")],
    "free prose": TOPICS,
}
CAPACITY = Capacity(pages=128, context=4096)
TURN_TOKENS = 32


@dataclass
class Totals:
    tokens: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)

    def add(self, side: str, tokens: int, seconds: float) -> None:
        self.tokens[side] += tokens
        self.seconds[side] = self.seconds.get(side, 0) + seconds

    def __str__(self) -> str:
        rates = (f"{side} {self.tokens[side] / s:.1f}" for side, s in self.seconds.items())
        return f"{', '.join(rates)} tokens/s"

    def ratio(self, side: str, other: str) -> float:
        return self.tokens[side] / self.seconds[side] * self.seconds[other] / self.tokens[other]


def decode_in_turns(steppers: dict[str, Stepper], requests: list[Request], totals: Totals) -> None:
    for stepper in steppers.values():
        jobs = [Job(request, CAPACITY.context) for request in requests]
        for job in jobs:
            stepper.add(job, Sampler(job.request))
        while any(job.length == len(job.request.prompt) for job in jobs):
            stepper.step()
    while busy := [side for side, stepper in steppers.items() if stepper.busy]:
        side, tokens = min(busy, key=lambda side: totals.tokens[side]), 0
        started = time.perf_counter()
        while steppers[side].busy and tokens < TURN_TOKENS:
            tokens += len(steppers[side].step())
        totals.add(side, tokens, time.perf_counter() - started)


def engine(args: argparse.Namespace) -> None:
    (checkpoint, vocabulary), threads = open_checkpoint(args.model), make_threads()
    template, stops = ChatTemplate(Tokenizer(vocabulary)), list(vocabulary.stop_ids)
    drafter: Drafter = NgramDrafter()
    if args.draft:
        draft = open_checkpoint(args.draft)[0]
        model = load_model(draft, Plan(CAPACITY, args.draft_quantize).of_draft(draft.spec), threads)
        drafter = ModelDrafter(model, checkpoint.spec.vocab_size)
    models = [load_model(checkpoint, Plan(CAPACITY), threads) for _ in range(2)]
    sampling = Sampling(temperature=args.temperature)
    for name in args.workloads:
        models.reverse()  # one may have been luckier with its memory
        steppers = {"off": Stepper(models[0]), "on": Stepper(models[1], drafter=drafter)}
        prompts = [template.encode([{"role": "user", "content": text}]) for text in WORKLOADS[name]]
        requests = [Request(str(p), p, sampling, args.tokens, stops) for p in prompts]
        totals = Totals()
        for first in range(0, len(requests), args.streams):
            decode_in_turns(steppers, requests[first : first + args.streams], totals)
        stats = steppers["on"].stats()
        print(
            f"{name}: {totals}; {totals.ratio('on', 'off'):.3f} times. {stats.drafts} drafts in "
            f"{stats.steps} steps had {stats.draft_tokens} tokens, and {stats.accepted_tokens} of "
            f"the {stats.generated_tokens} generated came from them.",
            flush=True,
        )


def stream(http: httpx.Client, text: str, args: argparse.Namespace) -> tuple[int, float]:
    """The tokens after the first, and the seconds that they took."""
    body = {
        "model": http.get("/v1/models").raise_for_status().json()["data"][0]["id"],
        "messages": [{"role": "user", "content": text}],
        "max_tokens": args.tokens,
        "temperature": args.temperature,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    first = None
    with http.stream("POST", "/v1/chat/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if first is None and any(c["delta"].get("content") for c in chunk["choices"]):
                    first = time.perf_counter()
    assert first, "the reply was empty"
    return chunk["usage"]["completion_tokens"] - 1, time.perf_counter() - first


def servers(args: argparse.Namespace) -> None:
    named = dict(server.split("=", 1) for server in args.servers)
    clients = [
        (n, httpx.Client(base_url=u, timeout=600, trust_env=False)) for n, u in named.items()
    ]
    for _, http in clients:
        stream(http, "Say hello.", args)
    for name in args.workloads:
        totals = Totals()
        for text in WORKLOADS[name]:
            for side, http in clients:
                totals.add(side, *stream(http, text, args))
            clients.reverse()
        print(f"{name}: {totals}", flush=True)


def steps(args: argparse.Namespace) -> None:
    checkpoint, vocabulary = open_checkpoint(args.model)
    tokens = Tokenizer(vocabulary).encode(inspect.getsource(difflib))
    pages = range(args.depth // 64 + 2)
    model = load_model(checkpoint, Plan(Capacity(len(pages), 64 * len(pages))), make_threads())
    for start in range(0, args.depth, 1024):
        model.forward([Span(tokens[start : min(start + 1024, args.depth)], start, pages)])
    times: dict[int, list[float]] = {count: [] for count in (1, 2, 3, 4, 6, 8, 12, 16)}
    for at in range(args.depth, args.depth + 15 * 16, 16):
        for count, seconds in times.items():
            started = time.perf_counter()
            model.forward([Span(tokens[at : at + count], args.depth, pages, count)])
            seconds.append(time.perf_counter() - started)
    one, *others = map(statistics.median, times.values())
    costs = (f"{n}: {each / one:.2f}" for n, each in zip([*times][1:], others, strict=True))
    print(f"1 token: {one * 1000:.1f} ms", *costs, sep="; ")


def search(args: argparse.Namespace) -> None:
    text = "".join(inspect.getsource(module) for module in (argparse, difflib, inspect, statistics))
    tokenizer = Tokenizer(open_checkpoint(args.model)[1])
    tokens = tokenizer.encode(text)
    tokens = (tokens * (args.depth // len(tokens) + 1))[: args.depth]
    job, seconds = Job(Request("", tokens), 2 * args.depth), []
    for token in tokenizer.encode(inspect.getsource(sched)):
        job.append(token)
        started = time.perf_counter()
        NgramDrafter().extend({job: ()})  # a new one, which knows nothing of the job
        seconds.append(time.perf_counter() - started)
    print(f"median {statistics.median(seconds) * 1e6:.0f} µs, longest {max(seconds) * 1e6:.0f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    works = parser.add_subparsers(required=True)

    def add(work: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        each = works.add_parser(work.__name__)
        each.set_defaults(work=work)
        return each

    own, remote, costs, scan = map(add, (engine, servers, steps, search))
    for each in (own, remote):
        each.add_argument("--tokens", type=int, default=320, help="the most in a reply")
        each.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
        each.add_argument("--temperature", type=float, default=0)
    own.add_argument("model", type=Path)
    own.add_argument("--draft", type=Path, help="a draft model; by default, n-grams")
    own.add_argument("--draft-quantize", choices=["q8", "q4"])
    own.add_argument("--streams", type=int, default=1)
    remote.add_argument("servers", nargs="+", metavar="NAME=URL")
    for each, depth in ((costs, 512), (scan, 131_072)):
        each.add_argument("model", type=Path)
        each.add_argument("--depth", type=int, default=depth)
    args = parser.parse_args()
    args.work(args)


if __name__ == "__main__":
    main()
