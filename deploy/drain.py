"""Run before stopping the router's Ray node, which would cut its streams off.

The router refuses new requests from now on. This ends when the open ones have, or after the
server's `drain_timeout`.
"""

import ray

from moeray.cluster.channels.peer import call_replica

LONGEST_DRAIN_SECONDS = 86_400

ray.init(address="auto", log_to_driver=False)
call_replica("moeray", "router", "drain", timeout=LONGEST_DRAIN_SECONDS)
