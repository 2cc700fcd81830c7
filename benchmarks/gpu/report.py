"""The report's file. It has a section for each part, which a later run of that part replaces."""

import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu import targets

SUMMARY = "## Targets"


class Report:
    def __init__(self, path: Path, machine: str, parts: Sequence[str]) -> None:
        self._path, self._title = path, f"# {machine}"
        self._sections: dict[str, list[str]] = {_heading(part): [] for part in parts}
        earlier = path.read_text(errors="replace") if path.exists() else ""
        title, *lines = earlier.splitlines() or [self._title]
        if title != self._title:
            sys.exit(f"{path} does not begin with `{self._title}`. Name another file.")
        section: list[str] = []
        for line in lines:
            if line in self._sections or line == SUMMARY:
                section = self._sections.get(line, [])
            else:
                section.append(line)
        self._write()  # so that a bad path shows before a part has run

    def add(self, part: str, lines: Sequence[str]) -> None:
        self._sections[_heading(part)] = ["", *lines, ""]
        self._write()

    def summary(self) -> list[str]:
        lines = [line for section in self._sections.values() for line in section]
        return [SUMMARY, "", *targets.summary(lines)]

    def _write(self) -> None:
        lines = [self._title, ""]
        for heading, section in self._sections.items():
            lines += [heading, *section] if section else []
        self._path.write_text("\n".join([*lines, *self.summary(), ""]))


def has_failed(lines: Sequence[str]) -> bool:
    return any(line.startswith(("FAILED", "STOPPED")) or "MISSED" in line for line in lines)


def _heading(part: str) -> str:
    return f"## {part}"
