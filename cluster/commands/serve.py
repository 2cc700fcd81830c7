"""`moeray serve`."""

from moeray.cluster.commands.flags import takes_settings
from moeray.cluster.planning.api_key import with_key
from moeray.cluster.settings import Settings


@takes_settings()
def serve(settings: Settings) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs.

    Ctrl-C ends open requests at once, and SIGTERM lets them finish.
    """
    from moeray.cluster.embedded.launcher import launch  # other commands need no kernels

    launch(with_key(settings))
