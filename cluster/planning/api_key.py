"""Where a server's key comes from, and when it must have one."""

from pathlib import Path

from moeray.cluster.api.http.listener import is_loopback
from moeray.cluster.saved_text import read_file
from moeray.cluster.settings import API_KEY_VARIABLE, DeploySettings, Settings, default_api_key
from moeray.cluster.values import fit_for_a_header
from moeray.workers.errors import UserError

FOR_THE_COMMAND = (
    f"Give a key with --api-key-file, --api-key or ${API_KEY_VARIABLE}. If it is meant to be "
    "open, say so with --no-api-key."
)
UNSEEN_SHELL = (
    f"`serve deploy` does not pass on its shell's ${API_KEY_VARIABLE}. In `args`, set "
    "api_key_file to a file on the router's node, or export the variable there before `ray start`."
)
FOR_SERVE = f"{UNSEEN_SHELL} If it is meant to be open, say so with `no_api_key: true`."
FOR_THE_PROXY = (
    "To keep it to this host, run `serve shutdown`, and deploy with `http_options: {host: "
    "127.0.0.1}`, or with a port and `proxy_location: Disabled`."
)


def with_key(settings: Settings, proxy_host: str | None = None) -> Settings:
    """On the router's node. Refuses to serve beyond loopback without a key, unless told to."""
    key = _key_of(settings)
    if not (key or settings.no_api_key):
        exposed = "There is no API key, so anyone who reaches {} could use the model."
        if proxy_host is not None and not is_loopback(proxy_host):
            where = f"Serve's proxy on {proxy_host}"
            raise UserError(f"{exposed.format(where)} {FOR_SERVE} {FOR_THE_PROXY}")
        if settings.port is not None and not is_loopback(settings.host):
            remedy = FOR_SERVE if isinstance(settings, DeploySettings) else FOR_THE_COMMAND
            raise UserError(f"{exposed.format(settings.host)} {remedy}")
    return settings.model_copy(update={"api_key": key})


def _key_of(settings: Settings) -> str | None:
    """Any of the three settings comes before the environment."""
    named = "api_key" in settings.model_fields_set and settings.api_key
    if sum(map(bool, (named, settings.api_key_file, settings.no_api_key))) > 1:
        raise UserError("Give only one of --api-key, --api-key-file and --no-api-key.")
    if settings.no_api_key:
        return None
    if settings.api_key_file:
        return _read_key(settings.api_key_file)
    # Serve reads the settings on a node of its choice, which may not have the variable.
    key = settings.api_key or default_api_key()
    return key and _checked(key, f"${API_KEY_VARIABLE}")


def _read_key(path: Path) -> str:
    words = read_file(path, "The key file").split()
    if len(words) != 1:
        found = f"holds {len(words)} words" if words else "is empty"
        raise UserError(f"The key file {path} {found}. Put one key in it, and nothing else.")
    return _checked(words[0], f"The key file {path}")


def _checked(key: str, source: str) -> str:
    try:
        return fit_for_a_header(key)
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from None
