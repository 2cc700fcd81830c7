"""Failures of the hub's client, kept apart from moeray's own."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from moeray.workers.errors import UserError


@contextmanager
def asking_hub(repo: str) -> Iterator[None]:
    """Around a transfer, and never around the reading of what it brought."""
    try:
        yield
    except Exception as error:  # it lets those of its HTTP library through
        cause = str(error).strip().partition("\n")[0]
        remedy = (
            "Set HF_HOME to a folder that you can write to."
            if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS)
            else "Check the name, the network and the free disk space. "
            "A gated model needs `hf auth login`."
        )
        raise UserError(
            f"{repo} is not a local path, and could not be downloaded: {cause}\n{remedy}"
        ) from None
