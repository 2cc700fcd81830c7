"""How each family of models writes tool calls. Reading, writing and grammars follow from a row."""

import re
from dataclasses import dataclass, replace

THINK, THOUGHT = "<think>", "</think>"
FIELD = re.compile(r"\$([a-z]+)")


@dataclass(frozen=True)
class Dialect:
    """`section[0] start body end between start body end section[1]`. Fields are marked `$`."""

    name: str
    signs: tuple[str, ...]  # a template that holds them all speaks this dialect
    start: str
    body: str  # $name, $arguments, and $index, the call's place in the conversation
    end: str
    between: str = ""
    section: tuple[str, str] = ("", "")
    parameter: str | None = None  # $key, $value, $string; without it, arguments are JSON
    enveloped: bool = False  # the body is one JSON object, whose keys may come in any order
    listed: bool = False  # `start` and `end` surround all the calls, in one JSON list
    other_start: str | None = None
    other_end: str | None = None
    other_bodies: tuple[str, ...] = ()  # slips, which count only with an offered tool's name
    no_parameters: str = ""  # what a call without any has in their place
    pythonic: bool = False  # the template writes values as Python does: True, False, None
    reminder: str = ""  # what the template leaves out when the client brings a system message
    efforts: tuple[str, ...] = ()  # the levels that the model knows, if its template prints any


def _dsml(name: str, sign: str, section: str, gap: str = "", no_parameters: str = "") -> Dialect:
    tag = f"｜DSML｜{gap}"
    return Dialect(
        name,
        signs=("DSML", sign),
        section=(f"<{tag}{section}>\n", f"\n</{tag}{section}>"),
        start=f"<{tag}invoke",
        body=' name="$name">\n$arguments',
        parameter=f'<{tag}parameter name="$key" string="$string">$value</{tag}parameter>\n',
        no_parameters=no_parameters,
        end=f"</{tag}invoke>",
        between="\n",
    )


_ENVELOPE = '{"name": "$name", "arguments": $arguments}'
_V3 = "function<｜tool▁sep｜>$name\n```json\n$arguments\n```"
_V3_1 = "$name<｜tool▁sep｜>$arguments"
_KIMI_ARGUMENTS = "<|tool_call_argument_begin|>$arguments"
_DEEPSEEK = Dialect(
    "deepseek-v3.1",
    signs=("<｜tool▁sep｜>",),
    section=("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"),
    start="<｜tool▁call▁begin｜>",
    body=_V3_1,
    other_bodies=(_V3, _V3_1, "function<｜tool▁sep｜>$name\n$arguments"),
    end="<｜tool▁call▁end｜>",
)
_GLM = Dialect(
    "glm-4.7",
    signs=("<tool_call>", "<arg_key>"),
    start="<tool_call>",
    body="$name$arguments",
    parameter="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    end="</tool_call>",
)
HERMES = Dialect(
    "qwen3",
    signs=("<tool_call>", "</tool_call>"),
    start="<tool_call>",
    body=f"\n{_ENVELOPE}\n",
    end="</tool_call>",
    between="\n",
    enveloped=True,
)

_GRANITE = Dialect(
    "granite-3.1",
    signs=("<|tool_call|>", "<|start_of_role|>"),
    start="<tool_call>",
    other_start="<|tool_call|>",
    body=_ENVELOPE,
    end="]",
    other_end="</tool_call>",
    between=", ",
    enveloped=True,
    listed=True,
    reminder="To use a tool, respond with <|tool_call|> followed by a JSON list of tools used.",
)

# A call is a message of its own, which `harmony/` reads and steers.
HARMONY = Dialect(
    "harmony",
    signs=("<|channel|>", "<|message|>", "<|call|>"),
    start="<|channel|>commentary to=functions.",
    body="$name <|constrain|>json<|message|>$arguments",
    end="<|call|>",
    between="<|start|>assistant",
    efforts=("low", "medium", "high"),
)

DIALECTS = (  # the first that fits is taken
    HARMONY,
    _dsml("deepseek-v3.2", "function_calls", "function_calls"),
    _dsml("deepseek-v4.1", " calls>", "calls", gap=" ", no_parameters="\n"),
    _dsml("deepseek-v4", "tool_calls", "tool_calls", no_parameters="\n"),
    replace(
        _DEEPSEEK,
        name="deepseek-v3",
        signs=(*_DEEPSEEK.signs, "```json"),
        body=_V3,
        between="\n",
    ),
    _DEEPSEEK,
    Dialect(
        "kimi-k2",
        signs=("<|tool_calls_section_begin|>",),
        section=("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        start="<|tool_call_begin|>",
        body=f"functions.$name:$index{_KIMI_ARGUMENTS}",
        other_bodies=tuple(
            name + _KIMI_ARGUMENTS for name in ("$name:$index", "functions.$name", "$name")
        ),
        end="<|tool_call_end|>",
    ),
    Dialect(
        "minimax-m2",
        signs=("<minimax:tool_call>", "<invoke name="),
        section=("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
        start="<invoke",
        body=' name="$name">\n$arguments',
        parameter='<parameter name="$key">$value</parameter>\n',
        end="</invoke>",
        between="\n",
    ),
    replace(
        _GLM,
        name="glm-4.5",
        signs=(*_GLM.signs, "</arg_key>\n"),
        body="$name\n$arguments",
        parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
        between="\n",
    ),
    _GLM,
    Dialect(
        "qwen3.5",
        signs=("<tool_call>", "<function=", "<parameter="),
        start="<tool_call>",
        body="\n<function=$name>\n$arguments</function>\n",
        parameter="<parameter=$key>\n$value\n</parameter>\n",
        pythonic=True,
        end="</tool_call>",
        between="\n",
    ),
    HERMES,
    replace(
        _GRANITE,
        name="granite-3.3",
        signs=(*_GRANITE.signs, "available_tools"),
        start="<|tool_call|>",
        other_start="<tool_call>",
    ),
    _GRANITE,
)


def dialect_of(template: str) -> Dialect | None:
    return next((d for d in DIALECTS if all(sign in template for sign in d.signs)), None)


def frame(dialect: Dialect) -> tuple[str, str, str]:
    """What comes before the first body, between two, and after the last."""
    if dialect.listed:
        return f"{dialect.start}[", dialect.between, dialect.end
    opening, closing = dialect.section
    start, end = dialect.start, dialect.end
    return opening + start, end + dialect.between + start, end + closing
