import pytest

from moeray.cluster.planning.api_key import with_key
from moeray.cluster.settings import API_KEY_VARIABLE, DeploySettings, Settings
from moeray.workers.errors import UserError


@pytest.fixture(autouse=True)
def _no_key_around(monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)


def key_of(**flags):
    return with_key(Settings(model="m", **flags)).api_key


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "llm.example"])
def test_beyond_loopback_a_key_is_needed_or_waived(host):
    with pytest.raises(UserError, match=r"--api-key-file.*--no-api-key"):
        key_of(host=host)
    assert key_of(host=host, api_key="k") == "k"
    assert key_of(host=host, no_api_key=True) is None


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.2", "::1", "localhost"])
def test_loopback_needs_none(host):
    assert key_of(host=host) is None


@pytest.mark.parametrize(
    ("args", "proxy"),
    [({"host": "0.0.0.0"}, None), ({"port": None}, "0.0.0.0"), ({"port": 8001}, "0.0.0.0")],
)
def test_under_serve_both_listeners_count(args, proxy):
    with pytest.raises(UserError, match=r"does not pass on .*api_key_file.*no_api_key: true"):
        with_key(DeploySettings(model="m", **args), proxy)
    assert with_key(DeploySettings(model="m", no_api_key=True, **args), proxy).api_key is None


def test_the_variable_may_be_only_on_the_routers_node(monkeypatch):
    settings = DeploySettings(model="m", host="0.0.0.0")
    monkeypatch.setenv(API_KEY_VARIABLE, "k")
    assert with_key(settings).api_key == "k"


def test_a_variable_from_a_secret_may_end_its_line_but_not_be_blank(monkeypatch):
    settings = DeploySettings(model="m")
    monkeypatch.setenv(API_KEY_VARIABLE, "k\r\n")
    assert key_of() == with_key(settings).api_key == "k"
    monkeypatch.setenv(API_KEY_VARIABLE, "\n")
    with pytest.raises(UserError, match=f"{API_KEY_VARIABLE}: Use printable"):
        with_key(settings)


def test_a_setting_comes_before_the_variable_and_two_are_refused(monkeypatch, tmp_path):
    monkeypatch.setenv(API_KEY_VARIABLE, "variable")
    (file := tmp_path / "key").write_text("file")
    assert [key_of(), key_of(api_key_file=file), key_of(no_api_key=True)] == [
        "variable",
        "file",
        None,
    ]
    for other in ({"api_key": "k"}, {"no_api_key": True}):
        with pytest.raises(UserError, match="only one of"):
            key_of(api_key_file=file, **other)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["sesame", "sesame\n", "\r\n sesame \r\n\r\n"])
def test_a_key_file_as_users_save_it(tmp_path, encoding, text):
    (file := tmp_path / "key").write_bytes(text.encode(encoding))
    assert key_of(api_key_file=file) == "sesame"


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (None, "No such file"),
        (b"\n", "is empty"),
        (b"sesame\nbarley\n", "holds 2 words"),
        ("sésame".encode(), "printable ASCII"),
        ("sesame".encode("utf-16"), "not UTF-8"),
        pytest.param(b"sesame" * 200_000, "larger than 1 MiB", id="large"),
    ],
)
def test_a_bad_key_file_never_means_no_key_and_is_not_shown(tmp_path, data, said):
    file = tmp_path / "key"
    if data is not None:
        file.write_bytes(data)
    with pytest.raises(UserError, match=said) as caught:
        key_of(api_key_file=file)
    assert str(file) in str(caught.value) and "same" not in str(caught.value)
