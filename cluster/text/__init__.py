"""From messages to tokens, and from tokens to thoughts, answers and tool calls."""

from moeray.cluster.text.chat import ChatFormat, ChatPrompt
from moeray.cluster.text.conversation import Constraint, Conversation, ToolChoice, Turn
from moeray.cluster.text.grammar import text_guidance
from moeray.cluster.text.parts import Answer, Call, Part, Thought, Tool
from moeray.cluster.text.reading.reader import Reader
from moeray.cluster.text.rendering.template import ChatTemplate, template_of
from moeray.cluster.text.tokenizer import Tokenizer

__all__ = [
    "Answer",
    "Call",
    "ChatFormat",
    "ChatPrompt",
    "ChatTemplate",
    "Constraint",
    "Conversation",
    "Part",
    "Reader",
    "Thought",
    "Tokenizer",
    "Tool",
    "ToolChoice",
    "Turn",
    "template_of",
    "text_guidance",
]
