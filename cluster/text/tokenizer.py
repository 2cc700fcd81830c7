"""Text to tokens, with a way to keep users' text from becoming control tokens."""

import re
import secrets
from collections.abc import Iterable

import tokenizers
from tokenizers import AddedToken, normalizers

from moeray.cluster.text.dialects import THINK, THOUGHT
from moeray.workers.checkpoints.bpe import spelled_bytes
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError

# DeepSeek does not flag its role markers as special, so their shape has to count too.
_MARKER_SHAPE = re.compile(r"<[|\uff5c].+[|\uff5c]>")
# Such as <tool_call>: no user's text may become one, but a model's are text to its reader.
_TAG_SHAPE = re.compile(r"</?\w+>|\uff5c\w+\uff5c")


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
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
        longest_first = sorted(self.marker_ids, key=len, reverse=True)
        self._any_marker = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._markers = tuple(self.marker_ids)
        self._beginnings = {text[:end] for text in self._markers for end in range(1, len(text))}
        self._longest = max(map(len, self._markers), default=0)
        initials = {re.escape(text[0]) for text in self._markers}
        self._initials = re.compile("|".join(initials) or "(?!)")

        # A wedge inside a marker hides it from the search for added tokens; the normalizer, which
        # runs next, takes the wedge out. Digits pass through a template's filters unchanged.
        self._wedge = f"{secrets.randbits(128):039}"
        backend.add_tokens([_before_normalizing(token) for token in markers.values()])
        steps = [normalizers.Replace(self._wedge, ""), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])

    def encode(self, text: str, add_bos: bool = True) -> list[int]:
        """Markers become control tokens, unless they went through `quote`."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(
                "The text holds half of a surrogate pair. Send valid Unicode."
            ) from None
        # Only the batch call lets other threads run meanwhile.
        ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        prefix = list(self.vocabulary.prefix_ids) if add_bos else []
        return ids if ids[: len(prefix)] == prefix else prefix + ids

    def quote(self, text: str) -> str:
        """`text`, such that `encode` finds no marker that begins in it, whatever follows."""
        end = len(text.rstrip())  # a template may trim it

        def wedged(initial: re.Match[str]) -> str:
            at = initial.start()
            whole = self._any_marker.match(text, at)
            begun = end - at < self._longest and text[at:end] in self._beginnings
            return initial[0] + self._wedge if whole or begun else initial[0]

        return self._initials.sub(wedged, text)

    def unquote(self, text: str) -> str:
        return text.replace(self._wedge, "")

    def split(self, text: str) -> list[str | int]:
        """The ids of the markers in `text`, and the text between them."""
        return [
            self.marker_ids.get(piece, piece) for piece in self._any_marker.split(text) if piece
        ]

    def token_bytes(self, token: int) -> bytes:
        """Not always whole characters. Empty for an id that only pads the model's vocabulary."""
        if token in self._added:
            return self._added[token].content.encode()
        return spelled_bytes(self._backend.id_to_token(token) or "")

    def decode(self, tokens: Iterable[int]) -> str:
        """Control tokens included."""
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")


def _before_normalizing(token: AddedToken) -> AddedToken:
    return AddedToken(
        token.content,
        single_word=token.single_word,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        special=token.special,
        normalized=False,
    )
