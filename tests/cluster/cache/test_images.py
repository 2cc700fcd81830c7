"""Named prefixes that hold pictures."""

from moeray.cluster.planning.config import prepare
from moeray.cluster.settings import Settings
from moeray.workers.load import open_tower
from tests.cluster.api.images.files import noise, part, saved
from tests.cluster.api.test_bad_requests import CHAT, MESSAGES, refusal
from tests.cluster.cache.served import CachingServer
from tests.cluster.scripted import eventually
from tests.support.running import load, make_threads


def asking(path, *seeds):
    pictures = [part(path, saved(noise(400, 300, seed))) for seed in seeds]
    return {"messages": [{"role": "user", "content": pictures}], "max_tokens": 1}


def test_a_prefix_moves_to_a_server_with_the_same_tower(models, tmp_path):
    def serve(folder, **flags):
        config = prepare(
            Settings(model=str(models.folder("qwen3.5-vision")), **flags), memory=10**11
        )
        model = load(config.checkpoint, threads := make_threads())
        tower = open_tower(model, config.checkpoint, config.plan, threads, tmp_path)
        return CachingServer(model, tmp_path / folder, card=config.card, tower=tower)

    def cached(server, *seeds):
        usage = server.http.post(CHAT, json=asking(CHAT, *seeds)).json()["usage"]
        eventually(lambda: not server.engine.stats().unsaved_pages)
        return usage["prompt_tokens_details"]["cached_tokens"]

    with serve("first") as server:
        named = server.http.post("/cache/warm?name=a", json=asking(MESSAGES, 0, 1)).json()
        export = server.http.get("/cache/export?name=a").content
    with serve("second", image_max_tokens=1000) as server:
        assert server.http.put("/cache/import", content=export).json() == named
        assert cached(server, 2, 1) == 0 and cached(server, 0, 1) >= 192
    with serve("third", no_images=True) as server:
        assert "another vision tower" in refusal(server.http.put("/cache/import", content=export))
