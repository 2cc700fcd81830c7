import pytest

from moeray.cluster.blueprint import prepare
from moeray.cluster.settings import Settings


def prepared(model, **flags):
    return prepare(Settings(model=str(model), **flags), memory=10**10)


def test_the_default_name_is_the_models_however_it_is_given(models):
    folder, shard = models.folder("v2"), models.gguf("v2", split=True)
    assert prepared(folder).card.name == folder.name
    assert prepared(folder / "model.safetensors").card.name == folder.name
    assert prepared(models.gguf("v2")).card.name == "v2-mainline-BF16"
    assert "-of-" in shard.name
    assert prepared(shard).card.name == "v2-mainline-BF16"


@pytest.mark.parametrize(("cache_dir", "noticed"), [("new/cache", False), ("file/cache", True)])
def test_an_unusable_cache_folder_is_pointed_out(models, tmp_path, cache_dir, noticed):
    (tmp_path / "file").touch()
    notices = prepared(models.folder("v2"), cache_dir=tmp_path / cache_dir).notices
    assert any("--cache-dir" in notice for notice in notices) == noticed
