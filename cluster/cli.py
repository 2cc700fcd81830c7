"""The `moeray` command. A subcommand is one file in commands/, and one line here."""

import signal
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from moeray.cluster.commands.bench import bench
from moeray.cluster.commands.cache import cache
from moeray.cluster.commands.chat import chat
from moeray.cluster.commands.plan import plan
from moeray.cluster.commands.serve import serve
from moeray.cluster.commands.spellings import KnowsOtherServers
from moeray.cluster.commands.verify import verify
from moeray.workers.errors import UserError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for takes_settings in (serve, plan, verify, bench):
    app.command(cls=KnowsOtherServers)(takes_settings)
app.command()(chat)
app.add_typer(cache, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"moeray {version('moeray')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve very large mixture-of-experts models."""


def main() -> None:
    # An exception would wait for a download's threads. A command with work to undo sets its own.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        app(prog_name="moeray")
    except UserError as error:
        sys.exit(f"moeray: {error}")


if __name__ == "__main__":
    main()
