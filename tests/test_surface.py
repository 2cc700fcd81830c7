"""What the product offers, against the tables of docs/surface.md."""

import inspect
import json
import re
import struct
from dataclasses import asdict
from pathlib import Path

import pytest
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families

from moeray.cluster import application
from moeray.cluster.api import metrics
from moeray.cluster.api.routes.endpoints import SESSION_HEADERS
from moeray.cluster.cache.prefix import Prefix
from moeray.cluster.cli import app
from moeray.cluster.settings import NODE_LABEL, Settings
from moeray.cluster.status import Status
from moeray.kernels.gpu.backend import Backend
from moeray.workers.engine.messages import Stats
from tests.cluster.cache.served import CachingServer
from tests.workers.engine.fakes import FakeModel

ROOT = Path(__file__).parents[1]
SOURCES = {
    path: path.read_text()
    for package in ("cluster", "workers", "kernels")
    for path in (ROOT / package).rglob("*.py")
}
APIS = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"


def listed():
    """Each row's first cell, and the code spans in its second."""
    tables = re.sub(r".*\n\|---.*", "", (ROOT / "docs/surface.md").read_text())
    rows = re.findall(r"^\| (.+?) \|(.*?)\|", tables, re.MULTILINE)
    return {part.replace("`", ""): re.findall("`(.+?)`", names) for part, names in rows}


def commands(command=None, line="moeray"):
    command = command or typer.main.get_command(app)
    yield line, command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{line} {name}")


def parameters(command):
    """Such as MODEL, --port or --quantize {q8,q4}."""
    for parameter in command.params:
        kind = inspect.signature(command.callback).parameters[parameter.name].annotation
        choices = [f"{{{words}}}" for words in re.findall(r"Literal\[(.*?)\]", str(kind))]
        name = parameter.opts[0] if parameter.opts[0].startswith("-") else parameter.name.upper()
        yield " ".join([name, *(re.sub("[' ]", "", words) for words in choices)])


def beyond(common, name, names):
    """`name` stands for all of `common`."""
    names = list(names)
    return [name, *(n for n in names if n not in common)] if {*common} <= {*names} else names


def command_line():
    rows = {line: list(parameters(command)) for line, command in commands()}
    serve = rows.pop("moeray serve")
    others = {line: beyond(serve, "moeray serve", names) for line, names in rows.items() if names}
    return {"moeray serve": serve, **others}


def configuration():
    rows = {}
    for name, builder in vars(application).items():
        if name.startswith("build"):
            fields = inspect.get_annotations(builder)["settings"].model_fields
            path = f"{application.__name__}:{name}"
            rows[path] = beyond(Settings.model_fields, "moeray serve", fields)
    schema = json.loads((ROOT / "helm/values.schema.json").read_text())
    return rows | {
        "Helm values": helm_values(schema, schema["definitions"]),
        "Environment": re.findall(r'"(MOERAY_\w+)"', "".join(SOURCES.values())),
        "Ray node label": [NODE_LABEL],
    }


def helm_values(node, definitions, path=""):
    """The keys under `settings` are Serve's, and `global` is Helm's."""
    if "$ref" in node:
        node = definitions[node["$ref"].rpartition("/")[2]]
    for part in [*node.get("allOf", ()), *filter(None, [node.get("items")])]:
        yield from helm_values(part, definitions, path)
    for name, inner in node.get("properties", {}).items():
        if name != "global":
            yield from list(helm_values(inner, definitions, f"{path}{name}.")) or [path + name]


def fields_in(value, path=""):
    if isinstance(value, list):
        return [field for item in value for field in fields_in(item, path)]
    if not isinstance(value, dict):
        return []
    nested = ((name, fields_in(inner, f"{path}{name}.")) for name, inner in value.items())
    return [field for name, inner in nested for field in inner or [path + name]]


def requests(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    routes = [f"{verb.upper()} {path}" for path, verbs in paths.items() for verb in verbs]
    bodies = {
        path: paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        for path in (*APIS, "/infill", "/tokenize", "/detokenize")
    }
    fields = {path: list(body["properties"]) for path, body in bodies.items()}
    common = [name for name in fields[APIS[0]] if all(name in fields[path] for path in APIS)]
    fields["/infill"] = [name for name in fields["/infill"] if name not in common]
    fields["/tokenize"] = beyond(fields[APIS[0]], APIS[0], fields["/tokenize"])
    return {
        "Routes": [*routes, "GET /openapi.json"],
        "Headers that name a conversation": SESSION_HEADERS,
        "Every API takes": common,
        **{
            f"{path} takes": [name for name in names if path not in APIS or name not in common]
            for path, names in fields.items()
        },
    }


def stored(server, folder):
    def format_of(data):
        magic, number = struct.unpack_from("<8sI", data)
        return f"{magic.decode()} {number}"

    export = server.http.get("/cache/export", params={"name": "a"}).content
    block, record = next(folder.glob("blocks*/*/*")), next(folder.glob("names*/*"))
    optional = [name for name, field in Prefix.model_fields.items() if field.exclude_if]
    return {
        "In the folder": sorted(p.name for p in folder.iterdir() if p.suffix != ".lock"),
        "Files": [format_of(block.read_bytes()), format_of(export)],
        "A name's record": fields_in(json.loads(record.read_text()) | dict.fromkeys(optional)),
    }


def answers(server):
    server.statuses["cache"] = Status("loading", attention=(Backend("triton", ""),))
    get, post, name = server.http.get, server.http.post, {"name": "a"}
    responses = {
        "/health": get("/health"),
        "/cluster": get("/cluster"),
        "/v1/models": get("/v1/models"),
        "/tokenize": post("/tokenize", json={"prompt": "a"}),
        "/detokenize": post("/detokenize", json={"tokens": []}),
        "GET /cache": get("/cache"),
        "DELETE /cache": server.http.delete("/cache", params=name),
    }
    return {f"{route} answers": fields_in(answer.json()) for route, answer in responses.items()}


def monitoring(server):
    families = list(text_string_to_metric_families(server.http.get("/metrics").text))
    groups = yaml.safe_load((ROOT / "deploy/monitoring/alerts.yaml").read_text())["groups"]
    rows = {
        "Labels": {name for f in families for s in f.samples for name in s.labels} - {"le"},
        "Alerts": [rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule],
    }
    for family in families:
        assert family.name.startswith("moeray_")
        name = family.name.removeprefix("moeray_") + "_total" * (family.type == "counter")
        rows.setdefault(f"{family.type.title()}s", []).append(name)
    return rows


@pytest.fixture(scope="module")
def offered(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    with CachingServer(FakeModel(), folder) as server:
        server.warm("a", [1] * 70).raise_for_status()
        rows = requests(server) | stored(server, folder) | answers(server) | monitoring(server)
    return {part: list(names) for part, names in (command_line() | configuration() | rows).items()}


def entries(rows):
    return {(part, name) for part, names in rows.items() for name in names}


def test_nothing_that_is_promised_has_gone(offered):
    assert sorted(entries(listed()) - entries(offered)) == []


def test_everything_that_is_offered_is_listed(offered):
    assert sorted(entries(offered) - entries(listed())) == []


def test_some_worker_counts_what_each_metric_reports():
    """A metric whose counter was renamed would still be declared, and always be empty."""
    others = "".join(text for path, text in SOURCES.items() if not path.samefile(metrics.__file__))
    known = {*asdict(Stats()), *asdict(Status()), *re.findall(r'"(\w+)"', others)}
    assert {counter for counter, _, _ in metrics.WORKER_METRICS} - known == set()


def test_help_explains_every_command_and_flag():
    for line, command in commands():
        for text in (command.help, *(parameter.help for parameter in command.params)):
            assert text and not text.startswith("Default"), (line, text)
