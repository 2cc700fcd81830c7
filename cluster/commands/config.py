"""`--config FILE`: the `args` of a Serve config, in YAML or JSON."""

import json
import os
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from moeray.cluster.commands.spellings import OTHER_SPELLINGS
from moeray.cluster.saved_text import read_file
from moeray.cluster.settings import DRAFT_SOURCES, DeploySettings, Settings
from moeray.workers.errors import UserError

PATHS = "api_key_file", "cache_dir", "chat_template"
MODELS = "model", "speculate"  # a path, or a hub name


@dataclass(frozen=True)
class Given:
    value: Any
    where: str  # for an error to begin with


def read_config(file: Path) -> dict[str, Given]:
    values, lines = _parse(file, read_file(file, "The config"))
    folder = file.absolute().parent if file.is_file() else Path.cwd()  # a pipe has none
    given = {}
    for key, value in values.items():
        place = f"{file}, line {lines.get(key, 1)}"
        if key not in Settings.model_fields:
            raise UserError(f"{place}: {_why_unknown(str(key))}")
        if value is not None:
            given[key] = Given(_relative_to(folder, key, value), f"{place}: {key}")
    return given


def _parse(file: Path, text: str) -> tuple[dict[Any, Any], dict[str, int]]:
    """The values, and each key's line."""
    is_json = file.suffix.lower() == ".json"
    if is_json or text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, and YAML may not
    text = text.replace(":\N{NO-BREAK SPACE}", ": ")  # as in text that is copied from a web page
    try:
        values = json.loads(text) if is_json else yaml.safe_load(text)
        root = yaml.compose(text, yaml.SafeLoader)
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: {error.msg}.") from None
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, perhaps a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{file}, line {line}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{file} is not YAML or JSON: {str(error).splitlines()[0]}.") from None
    if values is None:
        return {}, {}
    if not isinstance(values, dict):
        raise UserError(f"{file} must hold keys with values, such as `max_context: 128k`.")
    lines: dict[str, int] = {}
    for key, _ in root.value:
        line = key.start_mark.line + 1
        if key.value in lines:
            raise UserError(f"{file}, line {line}: {key.value} is on line {lines[key.value]} too.")
        lines[key.value] = line
    return values, lines


def _why_unknown(key: str) -> str:
    if key in DeploySettings.model_fields:
        return f"{key} is only for `serve deploy`."
    if key in ("applications", "proxy_location", "http_options", "args"):
        return f"{key} is a key of Serve's. Give only what is under an application's `args`."
    flag = "--" + key.replace("_", "-")
    meant = [name for name, others in OTHER_SPELLINGS.items() if flag in others]
    meant += get_close_matches(key, Settings.model_fields, 1, cutoff=0.7)
    hint = f"Did you mean {meant[0]}?" if meant else "`moeray serve --help` lists them."
    return f"{key!r} is not a setting. {hint}"


def _relative_to(folder: Path, key: str, value: Any) -> Any:
    if key not in (*PATHS, *MODELS) or not isinstance(value, str):
        return value
    path = os.path.join(folder, os.path.expanduser(value))
    if key in PATHS:
        return path
    is_path = value.startswith(".") or os.path.exists(path) or os.path.exists(value)
    return path if is_path and value not in DRAFT_SOURCES else value
