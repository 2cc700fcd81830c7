"""What can be done to the named prefixes of a store. Every result is plain data."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from pydantic import ByteSize

from moeray.cluster.cache.prefix import Prefix
from moeray.cluster.cache.store import DiskStore
from moeray.cluster.text.parts import Json
from moeray.kernels.ops import PAGE_TOKENS
from moeray.workers.errors import UserError


class NoSuchPrefix(UserError):
    pass


class Catalog:
    def __init__(self, store: DiskStore) -> None:
        self._store, self._names = store, store.names

    def listing(self) -> Json:
        stats = self._store.stats()
        prefixes = [self._describe(prefix) for _, prefix in sorted(self._names.all().items())]
        return {
            "blocks": stats.blocks,
            "bytes": stats.bytes,
            "max_bytes": stats.max_bytes,
            "prefixes": prefixes,
        }

    def whole(self, name: str) -> Prefix:
        """One whose blocks are all there."""
        prefix = self._find(name)
        found = self._describe(prefix)
        if found["stored_tokens"] < found["tokens"]:
            raise UserError(
                f"Only {found['stored_tokens']} of the {found['tokens']} tokens of {name!r} are "
                "still stored. Warm or import it again."
            )
        return prefix

    def admit(self, prefix: Prefix, replace: bool) -> None:
        """Refuse a prefix that cannot be added, before its blocks are made."""
        self._displaced(prefix, replace)
        pinned = [other for other in self._names.all().values() if other.pinned]
        sizes = {key: size for each in (*pinned, prefix) for key, size in each.sizes().items()}
        needed, allowed = ByteSize(sum(sizes.values())), ByteSize(self._store.stats().max_bytes)
        if needed > allowed and self._store.limit.known:
            raise UserError(
                f"{prefix.name!r} and the pinned prefixes need {needed.human_readable()}, but the "
                f"cache holds {allowed.human_readable()}. Unpin some, or raise --cache-size."
            )

    def stored(self, keys: Sequence[bytes]) -> int:
        return self._store.count(keys)

    def add(self, prefix: Prefix, replace: bool) -> Json:
        """The name may have been taken or pinned since `admit`. One that is pinned stays so."""
        with self._names.locked():
            old = self._displaced(prefix, replace)
            return self._write(prefix, pinned=bool(old and old.pinned))

    def pin(self, name: str) -> Json:
        with self._changing(name):
            return self._write(self.whole(name), pinned=True)

    def unpin(self, name: str) -> Json:
        with self._changing(name):
            return self._write(self._find(name), pinned=False)

    def remove(self, name: str) -> Json:
        """Forget a name, and delete the blocks that nothing else needs."""
        with self._changing(name):
            prefix = self._find(name)
            self._names.delete(name)
            named = {key for other in self._names.all().values() for key in other.block_keys()}
            freed = self._store.prune([key for key in prefix.block_keys() if key not in named])
        return {"name": name, "freed_bytes": freed}

    def _changing(self, name: str) -> AbstractContextManager[None]:
        self._find(name)  # without a name there may be no folder to lock
        return self._names.locked()

    def _displaced(self, prefix: Prefix, replace: bool) -> Prefix | None:
        """The one that has its name now, if that may give way."""
        old = self._names.all().get(prefix.name)
        if old and old.block_keys() != prefix.block_keys():
            if old.pinned:
                raise UserError(
                    f"Another prefix is pinned as {prefix.name!r}. Unpin or remove it, or choose "
                    "another name."
                )
            if not replace:
                raise UserError(
                    f"Another prefix is named {prefix.name!r}. Remove it, or rename this."
                )
        return old

    def _find(self, name: str) -> Prefix:
        if prefix := self._names.all().get(name):
            return prefix
        raise NoSuchPrefix(f"No prefix is named {name!r}. `moeray cache ls` lists them.")

    def _write(self, prefix: Prefix, pinned: bool) -> Json:
        prefix = prefix.model_copy(update={"pinned": pinned})
        self._names.write(prefix)
        return self._describe(prefix)

    def _describe(self, prefix: Prefix) -> Json:
        sizes, pages = prefix.sizes(), len(prefix.tokens) // PAGE_TOKENS
        keys = list(sizes)
        stored = self._store.count(keys[:pages])
        if prefix.snapshot and self._store.count(keys[pages:]) == 0:
            stored = 0  # pages alone save no work
        return {
            "name": prefix.name,
            "model": prefix.model,
            "tokens": pages * PAGE_TOKENS,
            "stored_tokens": stored * PAGE_TOKENS,
            "bytes": sum(sizes.values()),
            "pinned": prefix.pinned,
        }
