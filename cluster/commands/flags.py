"""The fields of `Settings`, as a command's arguments."""

import functools
import inspect
from collections.abc import Callable, Iterator, Set
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from moeray.cluster.commands.config import Given, read_config
from moeray.cluster.commands.spellings import OTHER_SPELLINGS
from moeray.cluster.settings import API_KEY_VARIABLE, Settings
from moeray.workers.errors import UserError

Command = Callable[..., None]

KEY_SOURCES = {"api_key", "api_key_file", "no_api_key"}
METAVARS = {int: "N", float: "X", Path: "PATH", ByteSize: "SIZE"}


def takes_settings(
    *, heeds: Set[str] = Settings.model_fields.keys()
) -> Callable[[Command], Command]:
    """Replace a command's first parameter, a `Settings`, with a flag for each field.

    Those that it does not heed are left out of its help, but taken, so that `serve`'s line works.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(model_flag: str | None, config: Path | None, **given: Any) -> None:
            flags = {name: given.pop(name) for name in Settings.model_fields}
            if model_flag is not None:
                if flags["model"] is not None:
                    raise UserError(f"Two models are given: {flags['model']} and {model_flag}.")
                flags["model"] = model_flag
            command(_settings(flags, read_config(config) if config else {}), **given)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [*_parameters(heeds), *own]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameters(heeds: Set[str]) -> Iterator[inspect.Parameter]:
    """None has a default, so that one left out does not override the config."""
    fields = dict(Settings.model_fields)
    model = typer.Argument(None, metavar="MODEL", help=fields.pop("model").description)
    yield _parameter("model", str, model)
    model = typer.Option(None, *OTHER_SPELLINGS["model"], metavar="MODEL", help="MODEL, as a flag.")
    yield _parameter("model_flag", str, model)
    config = "A YAML or JSON file of these flags, as in `max_context: 128k`. Flags override it."
    yield _parameter("config", Path, typer.Option(None, "--config", metavar="FILE", help=config))
    for name, field in fields.items():
        flags = _flag(name), *OTHER_SPELLINGS.get(name, ())
        default = f" Default: {field.default}." * bool(field.default and not field.default_factory)
        help = f"{field.description}{default}"
        kind, metavar = _kind(field)
        option = typer.Option(None, *flags, help=help, metavar=metavar, hidden=name not in heeds)
        yield _parameter(name, kind, option)


def _parameter(name: str, kind: Any, option: Any) -> inspect.Parameter:
    position = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, position, default=option, annotation=kind | None)


def _kind(field: FieldInfo) -> tuple[Any, str | None]:
    """Values reach `Settings` as they were typed, since it knows how each may be written."""
    for kind in (field.annotation, *get_args(field.annotation)):
        if kind is bool or get_origin(kind) is Literal:
            return kind, None
    return list[str] if field.default == () else str, _metavar(field.annotation) or "TEXT"


def _metavar(kind: Any) -> str | None:
    inner = map(_metavar, get_args(kind))
    return METAVARS.get(kind) if isinstance(kind, type) else next(filter(None, inner), None)


def _settings(flags: dict[str, Any], config: dict[str, Given]) -> Settings:
    typed = {name: Given(value, _flag(name)) for name, value in flags.items() if value is not None}
    if typed.keys() & KEY_SOURCES:
        config = {name: each for name, each in config.items() if name not in KEY_SOURCES}
    given = config | typed
    if "model" not in given:
        raise UserError("Name a MODEL: a GGUF file, a safetensors folder, or a hub name.")
    try:
        return Settings(**{name: each.value for name, each in given.items()})
    except ValidationError as error:
        first = error.errors()[0]
        name, why = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        where = given[name].where if name in given else f"${API_KEY_VARIABLE}"
        raise UserError(f"{where}: {why}.") from None


def _flag(name: str) -> str:
    return "MODEL" if name == "model" else "--" + name.replace("_", "-")
