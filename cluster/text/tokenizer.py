"""Text to tokens, with a way to keep users' text from becoming control tokens."""

import math
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

import tokenizers
from tokenizers import AddedToken, normalizers

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.dialects import THINK, THOUGHT
from moeray.workers.checkpoints.bpe import spelled_bytes
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError

# DeepSeek does not flag its role markers as special, so their shape has to count too.
_MARKER_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# Such as <tool_call>: no user's text may become one, but a model's are text to its reader.
_TAG_SHAPE = re.compile(r"</?[\w:]+>|\uff5c\w+\uff5c")

_SLICE_CHARACTERS = 1 << 16  # tokenized at a time
_TEXT_WEIGHT = 32  # what a text costs beside its characters
_BETWEEN_WORDS = re.compile(r" (?<=[^\W\d_] )(?=[^\W\d_])|(?<=[A-Za-z])[0-9]")  # or in base64
LONGEST_STRETCH = 1 << 21  # characters that cannot be cut, at some 300 bytes each to tokenize
_NEARBY = 512  # characters, which is more than any token has
_SURROGATE = re.compile("[\ud800-\udfff]")
_CHARACTERS_PER_TOKEN = 8  # twice the usual, so a prompt that fits is rarely gone through twice


class FarTooLong(Exception):
    """Tokenizing was given up."""


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary, most_characters: float = math.inf) -> None:
        """It raises FarTooLong for more than `most_characters` at a time."""
        self._most_characters = most_characters
        self.vocabulary = vocabulary
        self._backend = backend = tokenizers.Tokenizer.from_str(vocabulary.tokenizer_json)
        backend.no_truncation()
        backend.no_padding()
        self._added = backend.get_added_tokens_decoder()
        self.control_ids = frozenset(
            index
            for index, token in self._added.items()
            if (token.special or _MARKER_SHAPE.fullmatch(token.content))
            and token.content not in (THINK, THOUGHT)
        )
        markers = {
            index: token
            for index, token in self._added.items()
            if index in self.control_ids or _TAG_SHAPE.fullmatch(token.content)
        }
        self.marker_ids = {token.content: index for index, token in markers.items()}
        self._any_marker = re.compile(f"({_any_of(self.marker_ids)})")
        # Markers may overlap, so this takes only the first character of each.
        self._initials = re.compile(_any_of(self.marker_ids, "(?={})"))
        self._may_begin = re.compile(_any_of({text[0] for text in self.marker_ids}))
        self._beginnings = {text[:end] for text in self.marker_ids for end in range(1, len(text))}
        self._longest = max(map(len, self.marker_ids), default=0)

        # A wedge inside a marker hides it from the search for added tokens; the normalizer, which
        # runs next, takes the wedge out. Digits pass through a template's filters unchanged.
        self._wedge = f"{secrets.randbits(128):039}"
        backend.add_tokens([_before_normalizing(token) for token in markers.values()])
        steps = [normalizers.Replace(self._wedge, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

        # The backend's first pass finds these, longest first, and treats what lies between alone.
        first = [t for t in backend.get_added_tokens_decoder().values() if not t.normalized]
        self._any_added = re.compile(_any_of(token.content for token in first))
        self._cuts = {token.content for token in markers.values() if not token.lstrip}
        if any(token.single_word for token in first):
            self._cuts.clear()

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        """Markers become control tokens, unless they went through `quote`."""
        utf8(text)
        (ids,) = self.encode_each([text])
        return self.with_bos(ids) if add_bos else ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """Exactly one, if the vocabulary asks for it, whether or not the text has written it."""
        prefix = list(self.vocabulary.prefix_ids)
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def encode_each(self, texts: Sequence[str]) -> Iterator[list[int]]:
        """Short texts in batches, and long ones in slices."""
        if sum(map(len, texts)) > self._most_characters:
            raise FarTooLong
        batch: list[str] = []
        size = 0
        for text in texts:
            if size + len(text) > _SLICE_CHARACTERS:
                yield from self._encode_batch(batch)
                batch, size = [], 0
            if len(text) > _SLICE_CHARACTERS:
                yield [
                    token
                    for piece in self._slices(text)
                    for token in self._encode_batch([piece])[0]
                ]
            else:
                batch.append(text)
                size += len(text) + _TEXT_WEIGHT
        yield from self._encode_batch(batch)

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Only the backend's batch call lets other threads run meanwhile."""
        checkpoint()
        if any(len(text) > LONGEST_STRETCH for text in texts):
            raise UserError(
                f"The text has over {LONGEST_STRETCH:,} characters with no break between words. "
                "Shorten it."
            )
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _slices(self, text: str) -> Iterator[str]:
        """Cut between words, where the tokenizer shows that it cuts too."""
        start, at = 0, 0
        while found := _BETWEEN_WORDS.search(text, at + _SLICE_CHARACTERS):
            at = found.start()
            left, right = text[max(start, at - _NEARBY) : at], text[at : at + _NEARBY]
            before, after, across = self._encode_batch([left, right, left + right])
            if before + after == across:
                yield text[start:at]
                start = at
        yield text[start:]

    def refuse_hopeless(self, texts: Sequence[str], longest: int | None) -> None:
        """Raises FarTooLong, without going through all of them, if they are well past `longest`."""
        size = _SLICE_CHARACTERS
        if longest is None or sum(map(len, texts)) <= max(size, _CHARACTERS_PER_TOKEN * longest):
            return
        text, count = "".join(texts), 0
        utf8(text)
        for at in range(0, len(text), size):
            count += sum(map(len, self.encode_each([text[at : at + size]])))
            if count > 1.5 * longest:  # each cut adds a few tokens
                raise FarTooLong

    def cut(self, text: str) -> list[str]:
        """Parts whose tokens, one after another, are those of the whole."""
        places = (m.start() for m in _paced(self._any_added.finditer(text)) if m[0] in self._cuts)
        return [text[start:stop] for start, stop in pairwise([0, *places, len(text)])]

    def quote(self, text: str) -> str:
        """`text`, such that `encode` finds no marker that begins in it, whatever follows."""
        text = whole_characters(text)
        if not self._may_begin.search(text):
            return text
        end = len(text.rstrip())  # a template may trim it
        places = {initial.end() for initial in _paced(self._initials.finditer(text))}
        last = range(max(0, end - self._longest), end)
        places.update(at + 1 for at in last if text[at:end] in self._beginnings)
        return self._wedge.join(text[a:b] for a, b in pairwise([0, *sorted(places), len(text)]))

    def unquote(self, text: str) -> str:
        return text.replace(self._wedge, "")

    def split(self, text: str) -> list[str | int]:
        """The ids of the markers in `text`, and the text between them."""
        return [
            self.marker_ids.get(piece, piece) for piece in self._any_marker.split(text) if piece
        ]

    def has_marker(self, text: str) -> bool:
        return bool(self._any_marker.search(text))

    def token_bytes(self, token: int) -> bytes:
        """Not always whole characters. Empty for an id that only pads the model's vocabulary."""
        if token in self._added:
            return self._added[token].content.encode()
        return spelled_bytes(self._backend.id_to_token(token) or "")

    def decode(self, tokens: Iterable[int]) -> str:
        """Control tokens included."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")


def whole_characters(text: str) -> str:
    """A client that has cut a text within a surrogate pair sends that in every later request."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def _paced(matches: Iterable[re.Match[str]]) -> Iterator[re.Match[str]]:
    for match in matches:
        checkpoint()
        yield match


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise UserError("The text holds half of a surrogate pair. Send valid Unicode.") from None


def _any_of(words: Iterable[str], rest: str = "(?:{})") -> str:
    """A pattern for the longest of them. It is a tree, as DeepSeek has 800 to try at each `<`."""
    branches = [
        re.escape(first) + rest.format(_any_of(word[1:] for word in group)) if first else ""
        for first, group in groupby(sorted(words, reverse=True), lambda word: word[:1])
    ]
    return "|".join(branches) if branches else "(?!)"


def _before_normalizing(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        special=token.special,
        normalized=False,
    )
