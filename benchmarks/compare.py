"""What the benchmarks that compare servers share: their arguments, their rounds and their table."""

import argparse
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from statistics import median

from benchmarks.turns import in_turns
from moeray.workers.errors import UserError

METHOD = """\
In each round every command is started, measured and ended, one at a time. It gets --host and
--port. The table has the best round, or the median for a share. Its ratio says how many times as
good the first server is as the best of the others."""


@dataclass(frozen=True)
class Unit:
    overall: Callable[[list[float]], float]  # from the rounds' figures
    format: str
    less_is_better: bool = False

    def ratio(self, first: float, *others: float) -> float:
        return min(others) / first if self.less_is_better else first / max(others)


RATE, SHARE = Unit(max, ".1f"), Unit(median, ".0%")
SECONDS, COUNT = Unit(min, ".1f", less_is_better=True), Unit(min, ",", less_is_better=True)

Figure = tuple[str, Unit, float]
Measure = Callable[[list[str], argparse.Namespace], Iterable[Figure]]  # of one server's command


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def named(text: str) -> tuple[str, list[str]]:
    name, command = (text, text) if is_url(text) else text.split("=", 1)
    return name, shlex.split(command)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parser_for(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, epilog=METHOD, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("servers", nargs="+", type=named, metavar="NAME=COMMAND")
    parser.add_argument("--rounds", type=positive, default=1)
    return parser


def table(results: dict[str, list[list[Figure]]]) -> Iterator[list[str]]:
    heading = ["", *results, *["Ratio", "Round by round"] * (len(results) > 1)]
    yield from (heading, ["---"] * len(heading))
    for row, (label, unit, _) in enumerate(next(iter(results.values()))[0]):
        servers = [[figures[row][2] for figures in rounds] for rounds in results.values()]
        overall = [unit.overall(rounds) for rounds in servers]
        cells = [label, *(format(value, unit.format) for value in overall)]
        if len(servers) > 1:
            ratios = (f"{ratio:.2f}" for ratio in map(unit.ratio, *servers))
            cells += [f"{unit.ratio(*overall):.2f}", ", ".join(ratios)]
        yield cells


def compare(measure: Measure, args: argparse.Namespace) -> None:
    def visit(name: str, command: list[str]) -> list[Figure]:
        figures = []
        for label, unit, value in measure(command, args):
            print(f"{name}, {label}: {value:{unit.format}}", file=sys.stderr, flush=True)
            figures.append((label, unit, value))
        return figures

    try:
        results = in_turns({each[0]: partial(visit, *each) for each in args.servers}, args.rounds)
    except UserError as error:
        sys.exit(str(error))
    for cells in table(results):
        print(f"| {' | '.join(cells)} |")
