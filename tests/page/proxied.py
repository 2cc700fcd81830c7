"""Serves a model below /llm of Serve's proxy, until its input ends.

Start it only in a `private_environment`.
"""

import sys

from tests.e2e.behind_proxy import deployed

with deployed(*sys.argv[1:], route_prefix="/llm"):
    sys.stdin.read()
