"""From messages to tokens, and from tokens to text."""

from moeray.cluster.text.detokenizer import Detokenizer
from moeray.cluster.text.template import ChatTemplate
from moeray.cluster.text.tokenizer import Tokenizer

__all__ = ["ChatTemplate", "Detokenizer", "Tokenizer"]
