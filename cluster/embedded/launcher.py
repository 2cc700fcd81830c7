"""The process that the user sees: it checks, starts Ray, shows the load, and cleans up."""

from concurrent.futures import Future

from moeray.cluster.api.http.listener import listen
from moeray.cluster.embedded.process import EmbeddedRay
from moeray.cluster.settings import Settings


def launch(settings: Settings) -> None:
    assert settings.port is not None
    listen(settings.host, settings.port).close()
    with EmbeddedRay() as ray:
        from moeray.cluster.embedded.hosting import host  # beside the head's imports
        from moeray.cluster.planning.config import prepare

        config = prepare(settings)

        def announce(url: str) -> Future[None]:
            print(f"Serving {config.card.name} at {url}/v1", flush=True)
            return Future()

        host(config, ray, announce, public=True)
