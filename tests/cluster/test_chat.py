import signal
import subprocess

from tests.cluster.api.cards import QWEN
from tests.cluster.scripted import TOKENIZER, ScriptedServer, tokens_of
from tests.e2e.server import COMMAND, free_port, moeray, one_message


def test_a_conversation_keeps_its_history(scripted):
    done = moeray("chat", "--url", scripted.url, "--system", "be", input="\ufeffone\r\n\r\ntwo\r\n")
    assert (done.returncode, done.stdout) == (0, "hello world\nhello world\n")
    scripted.engine.requests.get()
    prompt = TOKENIZER.decode(scripted.engine.requests.get().prompt)
    assert prompt == "system\nbeuser\noneassistant\nhello worlduser\ntwoassistant\n"


def test_a_thought_is_shown_apart_and_stays_in_the_history():
    with ScriptedServer(QWEN) as server:
        server.engine.say("the fox</think>hello")
        done = moeray("chat", "--url", server.url, input="one\ntwo\n")
    assert (done.stdout, done.stderr) == ("hello\n" * 2, "the fox\n\n" * 2)
    first, second = server.prompt(), server.prompt()
    assert second.startswith(f"{first}the fox</think>hello")


def test_the_servers_refusal_is_shown(scripted):
    assert "temperature" in one_message("chat", "hi", "--url", scripted.url, "--temperature", 9)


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
    monkeypatch.setattr("moeray.cluster.api.openai.errors.error_body", lambda _: {"error": "no"})
    assert "does not speak" in one_message("chat", "hi", "--url", f"{scripted.url}/other")
