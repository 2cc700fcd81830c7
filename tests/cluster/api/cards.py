"""Small models' cards whose templates think and call tools, each in a real family's manner."""

from dataclasses import replace

from moeray.workers.spec import Rounded, VisionSpec
from tests.cluster.scripted import CARD
from tests.support.text import make_tokenizer

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
KIMI_MARKERS = [
    *("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>", "<|tool_call_begin|>"),
    *("<|tool_call_argument_begin|>", "<|tool_call_end|>"),
]


def _card(calls, opening="", content="{{ m.content }}", markers=()):
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(TAGS)
    tokenizer.add_special_tokens([*KIMI_MARKERS, *markers])
    template = (
        "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|eos|>{% endif %}"
        "{% if reasoning_effort %}<|turn|>effort\n{{ reasoning_effort }}<|eos|>{% endif %}"
        "{% for m in messages %}"
        "<|turn|>{{ m.role }}\n"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        + content
        + "{% if m.tool_calls %}"
        + calls
        + "{% endif %}<|eos|>"
        "{% endfor %}"
        "<|turn|>assistant{{ '\n' }}" + opening
    )
    vocabulary = replace(CARD.vocabulary, tokenizer_json=tokenizer.to_str(), chat_template=template)
    return replace(CARD, context=4096, vocab_size=tokenizer.get_vocab_size(), vocabulary=vocabulary)


_HERMES_CALLS = (
    "{% for c in m.tool_calls %}"
    '<tool_call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments }}}\n'
    "</tool_call>{% endfor %}"
)
QWEN = _card(_HERMES_CALLS, opening="<think>{% if enable_thinking is false %}</think>{% endif %}")
PAD = "<|image_pad|>"
# A token stands for 8 x 8 pixels. No tower runs, so its own sizes are of no account.
SEEING = replace(
    _card(
        _HERMES_CALLS,
        content="{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else '(" + PAD + ")' }}{% endfor %}{% endif %}",
        markers=[PAD],
    ),
    vision=VisionSpec(
        PAD, Rounded(64, 1 << 24), (), (), 4, 2, 1, 8, 1, 8, 0, 2, "bicubic", None, 8
    ),
)
KIMI = _card(
    "<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>"
)
GLM = _card(
    "{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}"
    "{% for key, value in c.function.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key><arg_value>{{ value }}</arg_value>{% endfor %}"
    "</tool_call>{% endfor %}"
)


def qwen_call(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'
