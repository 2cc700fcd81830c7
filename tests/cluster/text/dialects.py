"""A reply in each dialect, spelled out, and the means to read and to generate one."""

import json
from dataclasses import replace
from functools import cache

import numpy as np

from moeray.cluster.text import (
    Answer,
    Call,
    ChatFormat,
    Conversation,
    Thought,
    Tokenizer,
    Tool,
    Turn,
)
from moeray.cluster.text.dialects import DIALECTS, HARMONY
from moeray.workers.checkpoints.bpe import BYTE_CHARACTERS
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.engine.guided_samplers import samplers_for
from moeray.workers.engine.messages import Request, Sampling
from tests.support.text import BOS, EOS, make_tokenizer

# As the vocabularies have them: added, and not flagged as special.
MARKERS = """
<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> ｜DSML｜
<tool_response> </tool_response> <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁sep｜>
<｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜User｜> <｜Assistant｜> <｜end▁of▁sentence｜>
<｜begin▁of▁sentence｜>
<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>
<|tool_call_argument_begin|> <|im_start|> <|im_end|> <|im_middle|> <|im_user|> <|im_system|>
<|im_assistant|> <|user|> <|assistant|> <|system|> <|observation|> <|tool_call|> <|start_of_role|>
<|end_of_role|> <|end_of_text|> <minimax:tool_call> </minimax:tool_call> <｜System｜>
<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>
""".split()  # noqa: SIM905

PLACE = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [Tool("weather", "The forecast", PLACE), Tool("now", None, None)]
ASKED = Conversation([Turn("user", "hello")], TOOLS)
ROME = '{"city": "Rome", "days": 2}'
CALLS = [Call("weather", ROME), Call("now", "{}")]

_LIST = f'[{{"name": "weather", "arguments": {ROME}}}, {{"name": "now", "arguments": {{}}}}]'
_INVOKES = (
    '<｜DSML｜invoke name="weather">\n'
    '<｜DSML｜parameter name="city" string="true">Rome</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">2</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n</｜DSML｜invoke>'
)
_SPACED = _INVOKES.replace('"now">', '"now">\n')
REPLIES = {  # of CALLS
    "deepseek-v3": (
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
        f"```json\n{ROME}\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n"
        "```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek-v3.1": (
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{ROME}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>"
    ),
    "deepseek-v3.2": f"<｜DSML｜function_calls>\n{_INVOKES}\n</｜DSML｜function_calls>",
    "deepseek-v4": f"<｜DSML｜tool_calls>\n{_SPACED}\n</｜DSML｜tool_calls>",
    "deepseek-v4.1": f"<｜DSML｜ calls>\n{_SPACED.replace('DSML｜', 'DSML｜ ')}\n</｜DSML｜ calls>",
    "kimi-k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{ROME}<|tool_call_end|><|tool_call_begin|>functions.now:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "minimax-m2": (
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">Rome</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n'
        "</minimax:tool_call>"
    ),
    "glm-4.5": (
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Rome</arg_value>\n"
        "<arg_key>days</arg_key>\n<arg_value>2</arg_value>\n</tool_call>\n"
        "<tool_call>now\n</tool_call>"
    ),
    "glm-4.7": (
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Rome</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><tool_call>now</tool_call>"
    ),
    "qwen3": (
        f'<tool_call>\n{{"name": "weather", "arguments": {ROME}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    ),
    "qwen3.5": (
        "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "granite-3.1": f"<tool_call>{_LIST}",
    "granite-3.3": f"<|tool_call|>{_LIST}",
}
NAMES = [dialect.name for dialect in DIALECTS if dialect is not HARMONY]  # those with tags

# Those of llama.cpp's collection. The dialect, and what the model writes before its calls.
TEMPLATES = {
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("deepseek-v3", "So."),
    "deepseek-ai-DeepSeek-V3.1": ("deepseek-v3.1", "So."),
    "deepseek-ai-DeepSeek-V3.2": ("deepseek-v3.2", "hm</think>So.\n\n"),
    "deepseek-ai-DeepSeek-V4": ("deepseek-v4", "hm</think>So.\n\n"),
    "deepseek-ai-DeepSeek-V4-Flash-0731": ("deepseek-v4", "hm</think>So.\n\n"),
    "Kimi-K2-Instruct": ("kimi-k2", "So."),
    "Kimi-K2-Thinking": ("kimi-k2", "<think>hm</think>So."),
    "GLM-4.6": ("glm-4.5", "\n<think>hm</think>\nSo.\n"),
    "GLM-4.7-Flash": ("glm-4.7", "hm</think>So."),
    "MiniMax-M2": ("minimax-m2", "hm\n</think>\n\nSo.\n"),
    "meta-llama-Llama-3.1-8B-Instruct": ("qwen3", "So."),  # which it is asked to use
    "Qwen-Qwen2.5-7B-Instruct": ("qwen3", "So.\n"),
    "Qwen-Qwen3-0.6B": ("qwen3", "<think>\nhm\n</think>\n\nSo.\n"),
    "Qwen3-Coder": ("qwen3.5", "So.\n\n"),
    "Qwen3.5-4B": ("qwen3.5", "hm\n</think>\n\nSo.\n\n"),
    "ibm-granite-granite-3.3-2B-Instruct": ("granite-3.3", "So."),
    "ibm-granite-granite-4.0": ("qwen3", "So.\n"),
}
R1 = "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B"  # it writes no thought back, not even an empty one

# It knows nothing of tools, so all that they need is written for it.
_TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|eos|>{% endfor %}<|turn|>assistant\n"
    "{% if thinking %}<think>{% endif %}"
)


def _vocabulary() -> Vocabulary:
    backend = make_tokenizer()
    backend.add_tokens(MARKERS)
    named = {"bos_token": BOS, "eos_token": EOS}
    return Vocabulary(backend.to_str(), None, named, (), frozenset([backend.token_to_id(EOS)]), {})


TOKENIZER = Tokenizer(_vocabulary())
_IDS = make_tokenizer().get_vocab()
SIZE = len(_IDS) + len(MARKERS)
(STOP,) = TOKENIZER.vocabulary.stop_ids
_BYTES = [_IDS[BYTE_CHARACTERS[byte]] for byte in range(256)]
_samplers = samplers_for(TOKENIZER.vocabulary, SIZE)


def template_in(name: str, forgets: bool = False) -> str:
    """One that `forgets` drops the thoughts before the last user's turn, as many do."""
    signs = next(dialect.signs for dialect in DIALECTS if dialect.name == name)
    kept = "m.reasoning_content and 'user' not in messages[loop.index:] | map(attribute='role')"
    template = _TEMPLATE.replace("if m.reasoning_content", f"if {kept}") if forgets else _TEMPLATE
    return "{#" + " ".join(signs) + "#}" + template


@cache
def format_of(name: str) -> ChatFormat:
    return ChatFormat(TOKENIZER, template_in(name))


@cache
def built_in(name: str) -> ChatFormat:
    return ChatFormat(Tokenizer(replace(TOKENIZER.vocabulary, chat_format=name)))


def published(request, name: str) -> str:
    checkout = request.getfixturevalue("llama_cpp").checkout
    return (checkout / f"models/templates/{name}.jinja").read_text()


def spelled(text: str) -> list[int]:
    """A byte at a time, markers too."""
    return [_BYTES[byte] for byte in text.encode()]


def scattered(text: str, rng) -> list[int]:
    """The same text in other tokens. Only a control token has no other spelling."""
    tokens = []
    for token in TOKENIZER.encode(text):
        whole = token in TOKENIZER.control_ids or rng.random() < 0.5
        tokens += [token] if whole else [_BYTES[byte] for byte in TOKENIZER.token_bytes(token)]
    return tokens


def joined(parts) -> list:
    """As a client puts a stream together. Calls lose their random ids."""
    whole = []
    for part in parts:
        if isinstance(part, Call):
            whole.append(Call(part.name, part.arguments))
        elif whole and type(whole[-1]) is type(part):
            whole[-1] = type(part)(whole[-1].text + part.text)
        else:
            whole.append(part)
    return whole


def read(chat_format, reply, chat=ASKED, stop=(), cut_short=False) -> list:
    reader = chat_format.reader(chat, chat_format.prompt(chat).opening, stop)
    tokens = TOKENIZER.encode(reply) if isinstance(reply, str) else reply
    parts = [part for token in tokens for part in reader.push(token)]
    return joined(parts + reader.finish(cut_short))


def sampler_for(chat_format, chat, seed=0):
    guidance = chat_format.guidance(chat, chat_format.prompt(chat).opening)
    sampling = Sampling(seed, logit_bias=[(token, -np.inf) for token in chat_format.banned(chat)])
    return _samplers(Request("r", [0], sampling, stop_tokens=[STOP], guidance=guidance))


def generate(chat_format, chat, wished="", seed=0, limit=5000) -> list[int]:
    """What a model writes that would like to write `wished`, and is random after that."""
    sampler = sampler_for(chat_format, chat, seed)
    wishes = [*TOKENIZER.encode(wished), STOP] if wished else []
    leaning = np.zeros(SIZE, np.float32)  # to whatever closes something
    leaning[[*spelled('"]}</\n,'), *TOKENIZER.marker_ids.values()]] = 4
    tokens = []
    while len(tokens) < limit:
        logits = leaning.copy()
        logits[wishes[len(tokens) : len(tokens) + 1]] = 100
        token = sampler.choose(logits, len(tokens))
        assert sampler.failure is None
        if token == STOP:
            return tokens
        tokens.append(token)
    raise AssertionError(f"no end to {TOKENIZER.decode(tokens)!r}")


def followed(chat, parts) -> Conversation:
    """The next request of a client that got this reply, and has run its calls."""
    texts = {type(part): part.text for part in parts if not isinstance(part, Call)}
    calls = [replace(c, id=f"call_{n}") for n, c in enumerate(parts) if isinstance(c, Call)]
    reply = Turn("assistant", texts.get(Answer, ""), texts.get(Thought), calls)
    results = [Turn("tool", "sunny", call_id=call.id) for call in calls]
    return replace(chat, turns=[*chat.turns, reply, *results])


def forgery(forged: bool) -> Conversation:
    """Every marker, or else a plain word, in every text that a client can send."""
    text = "x" + "".join(TOKENIZER.marker_ids) if forged else "plain"
    arguments = json.dumps({text: text, "list": [text]})  # whose escapes hide some markers
    turns = [
        Turn("system", text),
        Turn("user", text, name=text),
        Turn("assistant", text, text, [Call(text, arguments, text)]),
        Turn("tool", text, call_id=text),
        Turn("system", text),
    ]
    tool = Tool(text, text, {"properties": {text: {"description": text}}})
    return Conversation(turns, [tool], effort=text)


def markers_in(tokens) -> list[int]:
    return [token for token in tokens if token in TOKENIZER.marker_ids.values()]
