"""The fields of `Settings`, as a command's arguments."""

import functools
import inspect
from collections.abc import Callable, Set
from typing import Any

import typer
from pydantic import ByteSize, ValidationError
from pydantic.fields import FieldInfo

from moeray.cluster.settings import Settings
from moeray.workers.errors import UserError

Command = Callable[..., None]


def takes_settings(
    *, heeds: Set[str] = Settings.model_fields.keys()
) -> Callable[[Command], Command]:
    """Replace a command's first parameter, a `Settings`, with a flag for each field.

    Those that it does not heed are left out of its help, but taken, so that `serve`'s line works.
    """

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> None:
            flags = {name: given.pop(name) for name in Settings.model_fields}
            command(_validated(flags), **given)

        _, *own = inspect.signature(command).parameters.values()
        fields = Settings.model_fields.items()
        parameters = [_parameter(name, field, name not in heeds) for name, field in fields] + own
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(name: str, field: FieldInfo, hidden: bool) -> inspect.Parameter:
    kind, default = field.annotation, None if field.default_factory else field.default
    if kind in (ByteSize | None, tuple[ByteSize, ...] | None):
        kind = str
    if field.is_required():
        option = typer.Argument(help=field.description)
    else:
        option = typer.Option(default, _flag(name), help=field.description, hidden=hidden)
    return inspect.Parameter(
        name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=option, annotation=kind
    )


def _validated(flags: dict[str, Any]) -> Settings:
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        name, why = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
        raise UserError(f"{'MODEL' if name == 'model' else _flag(name)}: {why}.") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
