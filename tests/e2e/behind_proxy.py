"""Runs the application as `serve deploy` would, and prints two replies' lengths.

Start it only in a `private_environment`.
"""

import sys
from contextlib import contextmanager

import ray
from ray import serve

from moeray.cluster.application import build
from moeray.cluster.embedded.head import start_ray
from moeray.cluster.settings import DeploySettings
from tests.cluster.scripted import eventually, openai_client


@contextmanager
def deployed(model, port, route_prefix="/"):
    cluster = start_ray(1 << 29)
    try:
        serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
        settings = DeploySettings(model=model, served_model_name="test")
        serve.run(build(settings), route_prefix=route_prefix)
        yield
    finally:
        ray.shutdown()
        cluster.shutdown()


def ask(port):
    client = openai_client(f"http://127.0.0.1:{port}", "none")
    eventually(lambda: client._client.get(f"http://127.0.0.1:{port}/health").status_code == 200)
    fields = {"model": "test", "prompt": [5], "max_tokens": 5, "extra_body": {"ignore_eos": True}}
    whole = client.completions.create(**fields)
    chunks = list(client.completions.create(**fields, stream=True, logprobs=0))
    for header in ("origin", "host"):
        foreign = client._client.get(
            f"http://127.0.0.1:{port}/cache", headers={header: "other.example"}
        )
        assert foreign.status_code == 403, header
    return whole.usage.completion_tokens, len(chunks)


if __name__ == "__main__":
    model, port = sys.argv[1:]
    with deployed(model, port):
        lengths = ask(port)
    print(*lengths)
