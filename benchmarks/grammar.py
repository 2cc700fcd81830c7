"""Measure what constrained output costs in decode speed, on MODEL, in one process.

Each prompt is answered under its grammar, and then freely for as many tokens, in turn. A speed
runs from the first token to the last, and each figure is a median over the rounds.
"""

import argparse
import os
import statistics
import time
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

from moeray.cluster.text import (
    ChatFormat,
    Constraint,
    Conversation,
    Tokenizer,
    Tool,
    ToolChoice,
    Turn,
)
from moeray.kernels.cpu import ThreadPool
from moeray.workers.checkpoints.open import open_checkpoint
from moeray.workers.engine.engine import Engine
from moeray.workers.engine.guided_samplers import samplers_for
from moeray.workers.engine.messages import Event, Request, Sampling
from moeray.workers.load import load_model
from moeray.workers.models.step import Capacity
from moeray.workers.planning.plan import Plan

TOKENS = 128
CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "population": {"type": "integer", "minimum": 0},
        "climate": {"enum": ["dry", "mild", "tropical", "cold"]},
        "history": {"type": "string"},
    },
    "required": ["name", "population", "climate", "history"],
    "additionalProperties": False,
}
CITIES = {
    "type": "object",
    "properties": {"cities": {"type": "array", "items": CITY, "minItems": 5}},
    "required": ["cities"],
}
TURNS = [Turn("user", "Describe five cities in JSON: name, population, climate and history.")]
TOOLS = [Tool(f"save_{number}", "Saves cities", CITIES) for number in range(3)]
CASES = {
    "`json_object`": Conversation(TURNS, constraint=Constraint("json", {"type": "object"})),
    "`json_schema`": Conversation(TURNS, constraint=Constraint("json", CITIES)),
    "A required call": Conversation(TURNS, TOOLS, ToolChoice("required")),
}


def decode(engine: Engine, events: SimpleQueue[list[Event]], request: Request) -> tuple[int, float]:
    """How many tokens came, and how many a second."""
    engine.submit(request)
    times = []
    while True:
        (event,) = events.get()
        if event.error:
            raise SystemExit(event.error)
        times.append(time.perf_counter())
        if event.finish:
            return len(times), (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    checkpoint, vocabulary = open_checkpoint(args.model)
    model = load_model(
        checkpoint, Plan(Capacity(64, 4096)), ThreadPool(sorted(os.sched_getaffinity(0)))
    )
    samplers = samplers_for(vocabulary, model.spec.vocab_size)
    chat_format, events = ChatFormat(Tokenizer(vocabulary)), SimpleQueue[list[Event]]()
    engine = Engine(model, events.put, samplers=samplers)

    print("| Constraint | Free, tokens/s | Constrained | Cost | Compiling |\n|---|---|---|---|---|")
    for name, chat in CASES.items():
        prompt, rounds = chat_format.prompt(chat), []
        guidance = chat_format.guidance(chat, prompt.opening)
        for seed in range(args.rounds):
            free = Request(f"{name}{seed}", prompt.tokens, Sampling(seed, temperature=0.7), TOKENS)
            held = replace(free, stop_tokens=list(vocabulary.stop_ids), guidance=guidance)
            started = time.perf_counter()
            samplers(held)
            compiling = time.perf_counter() - started
            count, slow = decode(engine, events, held)
            _, fast = decode(engine, events, replace(free, id=f"{free.id}-", max_tokens=count))
            rounds.append((fast, slow, 1 - slow / fast, compiling * 1e3))
        medians = map(statistics.median, zip(*rounds, strict=True))
        print("| {} | {:.1f} | {:.1f} | {:.1%} | {:.0f} ms |".format(name, *medians), flush=True)
    engine.close()


if __name__ == "__main__":
    main()
