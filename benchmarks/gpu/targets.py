"""What the GPU path must reach. A part reports each as a line, and the summary finds those."""

from collections.abc import Iterator, Sequence

TARGETS = {
    "compile": "FlashInfer's and Triton's kernels compile",
    "tests": "The tests pass",
    "families": "Every family is right",
    "logprobs": "Logprobs within the limits for quantized weights",
    "deep logprobs": "The same at the end of the context",
    "sanitizer": "compute-sanitizer finds nothing in our kernels",
    "products": "Decode products at 70% of the memory bandwidth",
    "mla": "MLA decode within 10% of bare FlashInfer",
    "decode": "Decode within 15% of the expert time plus the GPU kernel time",
    "prefill": "Streamed prefill at 80% of its bound",
    "memory": "Peak GPU memory within 5% of the plan",
    "cpu tests": "The CPU's kernel tests pass on this host",
}


def verdict(target: str, met: bool, figures: str) -> str:
    assert target in TARGETS
    return f"- **{target}: {'met' if met else 'MISSED'}.** {figures}"


def outcome(target: str, lines: Sequence[str]) -> str:
    found = {line.split("**")[1] for line in lines if line.startswith(f"- **{target}: ")}
    if not found:
        return "not measured"
    return "MISSED" if f"{target}: MISSED." in found else "met"


def summary(lines: Sequence[str]) -> Iterator[str]:
    yield from ["| Target | Outcome |", "|---|---|"]
    yield from (f"| {text} | {outcome(target, lines)} |" for target, text in TARGETS.items())
