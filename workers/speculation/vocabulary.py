"""Whether a draft model's token ids mean what the target's do."""

import json
import re

from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError

GGUF_PADDING = re.compile(r"\[PAD\d+\]")


class Tokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        description = json.loads(vocabulary.tokenizer_json)
        self.added = {token["id"]: token["content"] for token in description["added_tokens"]}
        spellings = {id: text for text, id in description["model"]["vocab"].items()} | self.added
        self.spellings = {id: t for id, t in spellings.items() if not GGUF_PADDING.fullmatch(t)}
        self._vocabulary = vocabulary

    def is_text(self, id: int) -> bool:
        return id in self.spellings and id not in self.added

    def is_used(self, id: int) -> bool:
        """Whether a special token begins, ends or marks up this model's conversations."""
        vocabulary = self._vocabulary
        return id in self.added and (
            id in vocabulary.stop_ids
            or id in vocabulary.prefix_ids
            or self.added[id] in (vocabulary.chat_template or "")
        )

    def name(self, id: int) -> str:
        return repr(self.spellings[id]) if id in self.spellings else "absent"


def require_same_tokens(target: Vocabulary, draft: Vocabulary) -> None:
    """They may differ where one has padding or an unused special token, and the other no text."""
    own, other = Tokens(target), Tokens(draft)
    for id in sorted(own.spellings.keys() | other.spellings.keys()):
        if own.spellings.get(id) == other.spellings.get(id):
            continue
        if own.is_text(id) or other.is_text(id) or (own.is_used(id) and other.is_used(id)):
            raise UserError(
                f"The draft model has another vocabulary: token {id} is {other.name(id)} in it, "
                f"and {own.name(id)} in the model. Choose a draft of the same family, or "
                "--speculate ngram."
            )
