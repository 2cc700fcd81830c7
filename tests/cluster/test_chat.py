from tests.cluster.scripted import TOKENIZER
from tests.e2e.server import free_port, moeray, one_message


def test_a_conversation_keeps_its_history(scripted):
    done = moeray("chat", "--url", scripted.url, "--system", "be", input="\ufeffone\r\n\r\ntwo\r\n")
    assert (done.returncode, done.stdout) == (0, "hello world\nhello world\n")
    scripted.engine.requests.get()
    prompt = TOKENIZER.decode(scripted.engine.requests.get().prompt)
    assert prompt == "system\nbeuser\noneassistant\nhello worlduser\ntwoassistant\n"


def test_the_servers_refusal_is_shown(scripted):
    assert "temperature" in one_message("chat", "hi", "--url", scripted.url, "--temperature", 9)


def test_an_absent_server_is_explained():
    assert "moeray serve" in one_message("chat", "hi", "--url", f"http://127.0.0.1:{free_port()}")
