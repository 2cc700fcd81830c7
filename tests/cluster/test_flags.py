"""From a command line and a config file to settings."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer
import yaml

from moeray.cluster import settings
from moeray.cluster.cli import app
from moeray.cluster.commands.spellings import ANSWERS, INSTEAD, OTHER_SPELLINGS
from moeray.cluster.fields import SamplingFields
from moeray.cluster.settings import API_KEY_VARIABLE, DeploySettings, Settings
from moeray.workers.errors import UserError

ROOT = Path(__file__).parents[2]
COMMAND = typer.main.get_command(app)


def run(line):
    COMMAND.main(shlex.split(line), standalone_mode=False)


@pytest.fixture
def served(monkeypatch):
    """What `moeray serve` would start with."""
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    launched = []
    monkeypatch.setattr("moeray.cluster.embedded.launcher.launch", launched.append)
    return lambda line: run(f"serve {line}") or launched.pop()


@pytest.fixture
def config(tmp_path):
    def write(text, name="moeray.yaml", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return f"--config {tmp_path / name}"

    return write


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("-m m -c 128k -t 8 --alias a", "m --max-context 131072 --threads 8 --served-model-name a"),
        ("--model=m --ctx-size=1M -t8", "m --max-context 1048576 --threads 8"),
        ("m --max-model-len 1.5K", "m --max-context 1536"),
        ("m --temp 0 --repeat-penalty 1.1", "m --temperature 0 --repetition-penalty 1.1"),
        ("m -n 4k", "m --max-tokens 4096"),
        ("m -c 0 -n -1 -t -1 --seed -1 --reasoning-budget -1 --reasoning auto", "m"),
        ("m --max-model-len auto", "m"),
    ],
)
def test_other_servers_spellings(served, theirs, ours):
    assert served(theirs).model_dump() == served(ours).model_dump()


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("m --served-model-name a --served-model-name b --served-model-name a", ("a", "b")),
        ("m --served-model-name a b --port 9", ("a", "b")),
        ("-m m -a 'a, b'", ("a", "b")),
        ("--served-model-name a,b m", ("a,b",)),
        ("--served-model-name=-fa -- m", ("-fa",)),
    ],
)
def test_several_names(served, line, names):
    given = served(line)
    assert (given.model, given.served_model_name) == ("m", names)


@pytest.mark.parametrize(
    "name", ["max_context", "kv_tokens", "context_shift", "max_tokens", "reasoning_budget"]
)
def test_every_count_of_tokens_takes_a_unit(served, name):
    assert getattr(served(f"m --{name.replace('_', '-')} 128k"), name) == 131072
    assert getattr(DeploySettings(model="m", **{name: "128k"}), name) == 131072


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("", "Name a MODEL"),
        ("a -m b", "Two models"),
        ("m -c 128kb", "--max-context: Give a number of tokens"),
        ("m -c 1", "--max-context: .* 2"),
        ("m --kv-tokens 0k", "--kv-tokens: .* 2"),
        ("m --max-tokens 0", "--max-tokens: .* 1"),
        ("m --top-p 95", "--top-p: .* 1"),
        ("m --temp nan", "--temperature: "),
        ("m --top-k 1.5", "--top-k: "),
        ("m --cache-size -1", "--cache-size: "),
        ("m --alias a,,b", "--served-model-name: "),
        ("m --allow-origin localhost:3000", "--allow-origin: .* not an origin"),
        ("m --allow-origin null", "not an origin"),
        ("m --allow-origin https://a.example/app", "not an origin"),
        ("m --allow-origin http://a:99999", "--allow-origin: "),
        ("m --host 0.0.0.0", "--no-api-key"),
        ("m -mg 0", "-mg is not a flag"),
        ("m --context-shift --keep 4", "--keep .* Use --context-shift N"),
        ("m -ngl 99 -fa on", "-ngl .* --device cuda.*\n-fa .* Drop it"),
    ],
)
def test_mistakes_are_named(served, line, said):
    with pytest.raises(UserError, match=said):
        served(line)


def test_a_bad_variable_is_not_blamed_on_a_flag(served, monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "two words")
    with pytest.raises(UserError, match=f"{API_KEY_VARIABLE}: Use printable"):
        served("m")


def test_a_value_is_not_taken_for_a_flag(served):
    assert served("m --api-key -secret").api_key == "-secret"


def test_the_defaults_are_those_that_a_request_can_set():
    assert set(settings.SAMPLING) == SamplingFields.model_fields.keys() - {"seed", "min_tokens"}


def recipes_tables():
    """Each row as the other servers' flags, and our cell."""
    section = (ROOT / "docs/recipes.md").read_text().partition("## Coming from other engines")[2]
    for table in re.findall(r"\|---.*\n((?:\|.*\n)+)", section):
        rows = (row.rstrip("|").rpartition("|") for row in table.splitlines())
        yield [(re.findall(r"`(-[-\w]+)", theirs), ours.strip()) for theirs, _, ours in rows]


def test_the_recipes_list_what_the_command_takes_and_answers():
    taken, answered = recipes_tables()
    ours = {"model": "`MODEL`"} | {
        n: f"`--{n.replace('_', '-')}`" for n in OTHER_SPELLINGS.keys() - {"model"}
    }
    assert {cell: set(flags) for flags, cell in taken} == {
        ours[name]: set(flags) for name, flags in OTHER_SPELLINGS.items()
    }
    plain = {re.sub(r"\]\(.*?\)|[`*[]", "", cell): set(flags) for flags, cell in answered}
    assert plain == {answer: set(flags.split()) for flags, answer in INSTEAD.items()}


@pytest.mark.parametrize("command", ["serve", "plan", "verify", "bench"])
def test_each_other_flag_is_answered_with_flags_that_exist(command):
    ours = {flag for parameter in COMMAND.commands[command].params for flag in parameter.opts}
    for flag, answer in ANSWERS.items():
        assert set(re.findall(r"--[-\w]+", answer)) <= ours
        for line in (f"m {flag} 1", f"{flag}=1"):
            with pytest.raises(UserError, match=re.escape(answer)):
                run(f"{command} {line}")


ARGS = {
    "model": "org/name",
    "max_context": "128k",
    "deterministic": True,
    "min_p": 1e-05,
    "served_model_name": ["a", "🦊"],
    "allow_origin": "http://localhost:3000",
    "threads": None,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.yaml", yaml.safe_dump(ARGS)), ("a.json", json.dumps(ARGS, indent="\t"))]
)
def test_a_config_means_what_serves_args_do(served, config, name, text, encoding):
    given = served(config(text.replace("\n", "\r\n"), name, encoding))
    assert given.model_dump() == Settings(**ARGS).model_dump()


def test_yaml_switches_need_no_quotes(served, config):
    given = served(config("model: m\nreasoning: off\nspeculate: off\nport:"))
    assert (given.reasoning, given.speculate, given.port) == ("off", "off", 8000)


def test_a_config_that_was_copied_from_a_web_page(served, config):
    given = served(config("model:\xa0m\nport:\xa09"))
    assert (given.model, given.port) == ("m", 9)


def test_flags_come_before_the_config_even_at_their_defaults(served, config):
    file = config(
        "model: a\nport: 9\nkv_dtype: q8\nmax_tokens: 5\nthreads: 3\napi_key_file: absent"
    )
    given = served(f"b --port 8000 {file} --kv-dtype bf16 -n -1 --api-key k")
    assert (given.model, given.port, given.kv_dtype) == ("b", 8000, "bf16")
    assert (given.max_tokens, given.threads, given.api_key) == (None, 3, "k")


def test_paths_start_at_the_config(served, config, tmp_path):
    for name in ("m.gguf", "ngram", "key"):
        (tmp_path / name).write_text("sesame")
    text = "model: m.gguf\napi_key_file: key\ncache_dir: ~/kv\nchat_template: t\nspeculate: ngram"
    given = served(config(text))
    assert (given.model, given.chat_template) == (str(tmp_path / "m.gguf"), tmp_path / "t")
    assert (given.api_key, given.cache_dir, given.speculate) == (
        "sesame",
        Path.home() / "kv",
        "ngram",
    )


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("a.yaml", "port: 9\n\nmax_contxt: 9", "line 3: 'max_contxt' .* mean max_context"),
        ("a.yaml", "max-model-len: 9", "line 1: .* mean max_context"),
        ("a.yaml", "# mine\ntop_p: 95", "line 2: top_p: "),
        ("a.yaml", "port: 9\nport: 8", "line 2: port is on line 1 too"),
        ("a.yaml", "port: 9\napi_key: sesame: 1", "line 2: "),
        ("a.yaml", "port: 9\nnode: head", "line 2: node is only for `serve deploy`"),
        ("a.yaml", (ROOT / "deploy/serve.yaml").read_text(), "under an application's `args`"),
        ("a.yaml", "served_model_name: 3.10", "line 1: served_model_name: .* string"),
        ("a.yaml", "- port", "keys with values"),
        ("a.yaml", "port: !!python/name:os.getpid", "line 1: "),
        ("a.yaml", "port: \a", "not YAML"),
        ("a.yaml", "[" * 5000, "not YAML"),
        ("a.json", '{\n"port": 9\n"seed": 1}', "line 3: "),
        ("a.json", '{\n\t"port": 9,\n\t"threads": 0\n}', "line 3: threads: "),
    ],
    ids=lambda value: value[:20],
)
def test_a_fault_in_a_config_is_named_with_its_line(served, config, name, text, said):
    with pytest.raises(UserError, match=f"{name}.*{said}") as caught:
        served(f"m {config(text, name)}")
    assert "sesame" not in str(caught.value)


def test_commands_that_serve_nobody_need_no_key(models, monkeypatch, capsys):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    benched = []
    monkeypatch.setattr("moeray.cluster.bench.session.run", lambda given, *_: benched.append(given))
    for flags in ("--host 0.0.0.0", "--host 0.0.0.0 --api-key-file absent"):
        line = f"'{models.folder('v2')}' {flags}"
        run(f"plan {line}")
        assert "Projected" in capsys.readouterr().out
        run(f"bench {line}")
        with pytest.raises(UserError, match="Lower --depth"):
            run(f"verify {line} --depth 99999")
    assert len({given.api_key for given in benched} - {None}) == 2
