"""The workloads' checks, against a scripted server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moeray.cluster.bench.client import Client
from moeray.cluster.bench.workloads import Depth, decode
from moeray.workers.errors import UserError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "scripted"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(tuple(body["prompt"]))
        usage = {
            "prompt_tokens": len(body["prompt"]),
            "completion_tokens": body["max_tokens"],
            "prompt_tokens_details": {"cached_tokens": 0},
        }
        self.reply({"usage": usage | self.server.usage})

    def reply(self, body):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


class Server(ThreadingHTTPServer):
    request_queue_size = 16


@pytest.fixture
def server():
    with Server(("127.0.0.1", 0), Handler) as server:
        server.prompts, server.usage = [], {}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def client(server):
    return Client(f"http://127.0.0.1:{server.server_port}/v1")


def test_every_stream_of_every_run_has_a_new_prompt(server, client):
    result = Depth(client, 0).measure(decode(8), repeats=2)
    assert (len(result.runs), len(set(server.prompts))) == (2, 3 * 8)


@pytest.mark.parametrize(
    ("usage", "depth", "message"),
    [
        ({"completion_tokens": 7}, 0, r"counted 4 \+ 7"),
        ({"prompt_tokens_details": {"cached_tokens": 3}}, 0, "had 3 .* needs 0"),
        ({"prompt_tokens_details": None}, 0, "does not say"),
        ({"prompt_tokens_details": {"cached_tokens": None}}, 0, "does not say"),
        ({}, 100, "had 0 .* needs 128"),
    ],
)
def test_a_run_that_did_other_work_is_refused(server, client, usage, depth, message):
    server.usage = usage
    with pytest.raises(UserError, match=message):
        Depth(client, depth).measure(decode(1), 1)
