"""Opening and steering a reply in Harmony."""

from collections.abc import Mapping, Sequence

from moeray.cluster.text.conversation import Conversation, Turn
from moeray.cluster.text.dialects import Dialect
from moeray.cluster.text.grammar import ANY_TEXT, Rules, demands_of, lark_text
from moeray.cluster.text.harmony.headers import (
    ANALYSIS,
    COMMENTARY,
    CONSTRAIN,
    FINAL,
    MESSAGE,
    NAMESPACE,
    NEXT,
    RECIPIENT,
)
from moeray.cluster.text.harmony.parser import ChannelParser
from moeray.cluster.text.parts import Tool
from moeray.cluster.text.reading.markers import Markers
from moeray.cluster.text.reply_form import Parser
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.engine.messages import Guidance, Opening

_LONGEST_THOUGHT = 1 << 30  # tokens; llguidance takes no more than fit 32 bits


class Channels:
    """A `ReplyForm`. No one token begins a thought or a call, so only a grammar can steer it."""

    can_forbid_calls = True

    def __init__(self, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self._dialect, self._tokenizer = dialect, tokenizer
        self._thought_start = tokenizer.encode(ANALYSIS, add_bos=False)

    def opened(self, prompt: str, chat: Conversation, begun: Turn | None) -> tuple[str, Opening]:
        can_only_answer = chat.longest_thought == 0 and not chat.callable_tools
        if not (begun or (can_only_answer and chat.variables.get("add_generation_prompt", True))):
            return prompt, "free"
        begun, quote = begun or Turn("assistant"), self._tokenizer.quote
        thought = ANALYSIS + MESSAGE + quote(begun.thought) + NEXT if begun.thought else ""
        return prompt + thought + FINAL + MESSAGE + quote(begun.content), "answering"

    def guidance(self, chat: Conversation, opening: Opening) -> Guidance | None:
        demands, budget = demands_of(chat), chat.longest_thought
        rules = Rules(self._dialect, self._tokenizer, demands)
        if opening == "answering":
            return Guidance(rules.grammar(rules.answer())) if demands.need_grammar else None
        if not (demands.need_grammar or chat.forbids_calls) and budget is None:
            return None

        literal = rules.literal
        kind = rules.add(f'(" "? {literal(CONSTRAIN + "json")} | " json")? {literal(MESSAGE)}')
        last = [_call(tool, rules, kind) for tool in demands.tools]
        if not demands.required:
            last.append(f"{literal(FINAL)} {kind} {rules.answer()}")
        earlier = {ANALYSIS: _thought(budget, rules)}
        if demands.text_is_free:
            earlier[COMMENTARY] = ANY_TEXT
        steps = [f"({literal(h + MESSAGE)} {text} {literal(NEXT)})?" for h, text in earlier.items()]
        return Guidance(rules.grammar(f"{' '.join(steps)} ({' | '.join(last)})"))

    def banned(self, chat: Conversation) -> list[int]:
        return []

    def first_thought(self, tokens: Sequence[int]) -> int:
        start = self._thought_start
        places = (at for at, token in enumerate(tokens) if token == start[0])
        return next((at for at in places if list(tokens[at : at + len(start)]) == start), 0)

    def parser(
        self, chat: Conversation, opening: Opening, keep_control: bool
    ) -> tuple[Parser, Mapping[int, str]]:
        markers, takes_calls = Markers(self._tokenizer), bool(chat.callable_tools)
        parser = ChannelParser(markers, opening == "answering", takes_calls, keep_control)
        return parser, markers.stand_ins


def _thought(budget: int | None, rules: Rules) -> str:
    if budget is None:
        return ANY_TEXT
    return rules.add(ANY_TEXT, f"[max_tokens={min(budget, _LONGEST_THOUGHT)}]") if budget else ""


def _call(tool: Tool, rules: Rules, kind: str) -> str:
    """The model names the recipient after the channel, and its template before."""
    recipient, channel = lark_text(f" {RECIPIENT}{NAMESPACE}{tool.name}"), rules.literal(COMMENTARY)
    return f"({channel} {recipient} | {recipient} {channel}) {kind} {rules.arguments(tool)}"
