"""Other servers' flags: those that work here, and what to use in place of the rest."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

from moeray.workers.errors import UserError

OTHER_SPELLINGS = {
    "model": ("--model", "-m"),
    "threads": ("-t",),
    "max_context": ("-c", "--ctx-size", "--max-model-len"),
    "served_model_name": ("--alias", "-a"),
    "no_images": ("--no-mmproj", "--language-model-only"),
    "temperature": ("--temp",),
    "repetition_penalty": ("--repeat-penalty",),
    "max_tokens": ("-n", "--predict", "--n-predict"),
}

# The second table of "Coming from other engines", in docs/recipes.md.
INSTEAD = {
    "-hf --hf-repo --model-path --kt-weight-path --kt-method": (
        "Give MODEL: one checkpoint or hub name, with no conversion."
    ),
    "-tb --threads-batch --kt-cpuinfer": "Use --threads.",
    "--numa --kt-threadpool-count": "Use --expert-workers, by default one for each NUMA node.",
    "-ngl --n-gpu-layers -cmoe --cpu-moe -ot --override-tensor": (
        "Use --device cuda, which leaves the routed experts in RAM."
    ),
    "-ncmoe --n-cpu-moe": "Use --gpu-layers, which counts the layers whose experts are on the GPU.",
    "--kt-num-gpu-experts": "Use --hot-experts, by default what fits.",
    "-sm --split-mode -ts --tensor-split -tp --tensor-parallel-size -pp --pipeline-parallel-size": (
        "Use --device cuda:0+cuda:1 to split the layers, and --gpu-memory 24GB+16GB for the shares."
    ),
    "--gpu-memory-utilization --mem-fraction-static": "Use --gpu-memory, with a size such as 20GB.",
    "-np --parallel --max-num-seqs --max-total-tokens --context-length": (
        "Use --max-context for one request, and --kv-tokens for all. There are no slots."
    ),
    "-b --batch-size -ub --ubatch-size --max-num-batched-tokens --chunked-prefill-size": (
        "Drop it: chunks follow the plan and measured time."
    ),
    "-ctk --cache-type-k -ctv --cache-type-v --kv-cache-dtype": "Use --kv-dtype q8.",
    "--keep": "Use --context-shift N, which keeps the first N tokens.",
    "--slot-save-path --cache-ram --enable-prefix-caching": (
        "The prefix cache is on. Use --cache-dir and --cache-size."
    ),
    "--spec-type -md --model-draft --speculative-config": "Use --speculate.",
    "--override-kv": "Use --experts-per-token and --expert-scale. Other metadata is the file's.",
    "--kt-max-deferred-experts-per-token": "Use --deferred-experts.",
    "-mm --mmproj": "Put the mmproj file beside the model, where it is found by itself.",
    "--chat-template-file": "Use --chat-template.",
    "--override-generation-config": "Use --temperature, --top-p, --max-tokens and their like.",
    "-rea --chat-template-kwargs --default-chat-template-kwargs": (
        "Use --reasoning and --reasoning-effort. A request can set other variables."
    ),
    "--cors-origins --allowed-origins": "Use --allow-origin, once for each.",
    "--reasoning-format --reasoning-parser --tool-call-parser --enable-auto-tool-choice": (
        "Drop it: thoughts and calls are read as the chat template writes them."
    ),
    "-fa --flash-attn --jinja -rtr --no-mmap --metrics": "Drop it: that always applies.",
    "--trust-remote-code": "Drop it: a checkpoint's code never runs.",
}
ANSWERS = {flag: answer for flags, answer in INSTEAD.items() for flag in flags.split()}


class KnowsOtherServers(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = [each for each in self.get_params(ctx) if isinstance(each, TyperOption)]
        takes_value = {flag: not each.is_flag for each in options for flag in each.opts}
        given = list(_pairs(args, takes_value))
        if answers := [_answer(flag) for flag, _ in given if flag and flag not in takes_value]:
            raise UserError("\n".join(answers))
        return super().parse_args(ctx, list(_words(given)))


def _pairs(args: list[str], takes_value: Mapping[str, bool]) -> Iterator[tuple[str, str | None]]:
    """Each flag with its value, and each other word with no flag."""
    rest = args[::-1]
    while rest and rest[-1] != "--":
        flag, equals, value = (word := rest.pop()).partition("=")
        # The parser would read -ctv as `-c tv`.
        if not (flag in takes_value or flag in ANSWERS or re.fullmatch("-[a-zA-Z]{2,}", flag)):
            yield "", word
        elif equals:
            yield flag, value
        else:
            follows = takes_value.get(flag) and rest and rest[-1] not in ANSWERS
            yield flag, rest.pop() if follows else None
    yield from (("", word) for word in reversed(rest))


def _answer(flag: str) -> str:
    return f"{flag} is not a flag of moeray's. {ANSWERS.get(flag, 'See --help.')}"


def _words(given: list[tuple[str, str | None]]) -> Iterator[str]:
    """llama-server lists names with commas, and vLLM, once it has the model, with spaces."""
    has_model, last = False, ""
    for flag, value in given:
        is_bare = not flag and not str(value).startswith("-")
        if is_bare and has_model and last == "--served-model-name":
            flag = last
        has_model, last = has_model or is_bare or flag in OTHER_SPELLINGS["model"], flag
        if value is None:
            yield flag
        elif flag in OTHER_SPELLINGS["served_model_name"]:
            yield from (f"--served-model-name={name.strip()}" for name in value.split(","))
        elif flag.startswith("--"):
            yield f"{flag}={value}"
        else:
            yield from (flag, value) if flag else (value,)
