"""The page cache, and the processes that a benchmark has started."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

READ_BYTES = 16 << 20


def drop_from_page_cache(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read(files: list[Path]) -> None:
    buffer = bytearray(READ_BYTES)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


@contextmanager
def peak_memory() -> Iterator[None]:
    """Prints the largest sum of resident sizes, which counts shared pages more than once."""
    done, sizes = threading.Event(), [0]

    def sample() -> None:
        while not done.wait(0.1):
            with suppress(psutil.NoSuchProcess):
                sizes.append(sum(process.memory_info().rss for process in descendants()))

    threading.Thread(target=sample, daemon=True).start()
    yield
    done.set()
    print(f"peak memory of all processes: {max(sizes) / 1e9:.2f} GB")
