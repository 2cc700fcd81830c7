"""The load's progress: a bar on a terminal, and a line now and then in a log."""

import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

LINE_SECONDS = 30.0
RATE_SECONDS = 120.0  # of history for the estimate: a large model advances by whole percents


class Loading(Progress):
    def __init__(self, total_bytes: int, console: Console) -> None:
        super().__init__(
            *("{task.description}", BarColumn(), TaskProgressColumn(), TimeRemainingColumn()),
            "left",
            console=console,
            auto_refresh=False,
            speed_estimate_period=RATE_SECONDS,
            disable=not console.is_terminal,
        )
        self._task = self.add_task("Starting Ray", total=total_bytes)
        self._line_due = time.monotonic() + LINE_SECONDS

    def show(self, loaded_bytes: float | None) -> None:
        """None until the workers have started."""
        if loaded_bytes is not None:
            self.update(self._task, description="Loading", completed=loaded_bytes)
        self.refresh()
        if self.disable and time.monotonic() >= self._line_due:
            self._line_due = time.monotonic() + LINE_SECONDS
            [task] = self.tasks
            left = f", {timedelta(seconds=task.time_remaining)} left" if task.time_remaining else ""
            self.console.out(f"{task.description}: {task.percentage:.0f}%{left}", highlight=False)
