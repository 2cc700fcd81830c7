import os
import shlex
import signal
import subprocess

import pytest

from tests.cluster.api.cards import QWEN
from tests.cluster.scripted import TOKENIZER, ScriptedServer, tokens_of
from tests.e2e.server import COMMAND, PATIENCE, free_port, moeray, one_message


def test_a_conversation_keeps_its_history(scripted):
    done = moeray("chat", "--url", scripted.url, "--system", "be", input="\ufeffone\r\n\r\ntwo\r\n")
    assert (done.returncode, done.stdout) == (0, "hello world\nhello world\n")
    scripted.engine.requests.get()
    prompt = TOKENIZER.decode(scripted.engine.requests.get().prompt)
    assert prompt == "system\nbeuser\noneassistant\nhello worlduser\ntwoassistant\n"


@pytest.fixture
def shell(scripted, tmp_path):
    """Runs a line in which `chat` asks the scripted server."""

    def run(line, data=b"", **options):
        (tmp_path / "file").write_bytes(data)
        chat = shlex.join([*COMMAND, "chat", "--url", scripted.url])
        options |= {"cwd": tmp_path, "capture_output": True, "text": True, "timeout": PATIENCE}
        return subprocess.run(["bash", "-c", line.replace("chat", chat)], **options)

    return run


@pytest.mark.parametrize(
    ("line", "data", "message"),
    [
        ("cat file | chat Explain", b"\xef\xbb\xbf a\r\n\r\nb\r\n", " a\n\nb\n\nExplain"),
        ("chat Explain <file", b"a\r\nb", "a\nb\n\nExplain"),
        ("cat file | chat -", b"a\nb\n", "a\nb"),
        ("cat file | chat Explain", b"", "Explain"),
        ("chat Explain <&-", b"", "Explain"),
        # This one writes only when it has seen that it is waited for.
        (
            "(until [ -s said ]; do sleep .1; done; echo a) | chat Explain 2>said",
            b"",
            "a\n\nExplain",
        ),
    ],
)
def test_what_is_piped_in_is_part_of_one_message(scripted, shell, line, data, message):
    done = shell(line, data)
    assert (done.returncode, done.stdout, done.stderr) == (0, "hello world\n", "")
    assert TOKENIZER.decode(scripted.engine.requests.get().prompt) == f"user\n{message}assistant\n"
    assert scripted.engine.requests.empty()


def test_a_pipe_that_nobody_writes_to_is_not_waited_for(shell):
    read, write = os.pipe()
    with open(read) as stdin, open(write, "w"):
        done = shell("chat hi", stdin=stdin)
    assert done.stdout == "hello world\n" and "goes alone" in done.stderr


@pytest.mark.parametrize(
    ("line", "data", "said"),
    [
        ("chat hi <file", b"\x89PNG\r\n", "not UTF-8 text"),
        ("chat hi <file", b"ELF\0\0", "zero byte"),
        ("yes | chat hi", b"", "larger than 64 MiB"),
        ("chat - <file", b"\n", "nothing to send"),
    ],
)
def test_input_that_is_no_message_is_not_sent(scripted, shell, line, data, said):
    done = shell(line, data)
    assert done.returncode == 1 and said in done.stderr and scripted.engine.requests.empty()


def test_a_thought_is_shown_apart_and_stays_in_the_history():
    with ScriptedServer(QWEN) as server:
        server.engine.say("the fox</think>hello")
        done = moeray("chat", "--url", server.url, input="one\ntwo\n")
    assert (done.stdout, done.stderr) == ("hello\n" * 2, "the fox\n\n" * 2)
    first, second = server.prompt(), server.prompt()
    assert second.startswith(f"{first}the fox</think>hello")


def test_the_servers_refusal_is_shown(scripted):
    assert "temperature" in one_message("chat", "hi", "--url", scripted.url, "--temperature", -1)


def test_an_address_needs_no_scheme_and_a_missing_key_names_the_flag():
    with ScriptedServer(api_key="sesame") as server:
        assert "--api-key" in one_message("chat", "hi", "--url", server.url.removeprefix("http://"))


def test_an_absent_server_is_explained():
    assert "moeray serve" in one_message("chat", "hi", "--url", f"http://127.0.0.1:{free_port()}")


def test_ctrl_c_stops_a_reply_but_not_the_conversation(scripted):
    scripted.engine.script = tokens_of("hello")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "chat", "--url", scripted.url], **pipes) as chat:
        print("one", file=chat.stdin, flush=True)
        assert chat.stdout.read(5) == "hello"
        chat.send_signal(signal.SIGINT)
        scripted.engine.cancelled.get(timeout=30)
        scripted.engine.reset()
        assert chat.communicate("two\n")[0] == "\nhello world\n"
    assert "hello" in TOKENIZER.decode(scripted.engine.requests.get().prompt)


def test_another_kind_of_server_is_explained(scripted, monkeypatch):
    monkeypatch.setattr("moeray.cluster.api.errors.ApiError.for_openai", lambda _: {"error": "no"})
    assert "does not speak" in one_message("chat", "hi", "--url", f"{scripted.url}/other")
