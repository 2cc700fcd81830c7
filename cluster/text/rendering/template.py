"""Chat templates, rendered as transformers renders them. A template is untrusted code."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import SandboxedEnvironment

from moeray.cluster.offload import checkpoint
from moeray.cluster.text.dialects import THINK, THOUGHT
from moeray.cluster.text.rendering import deepseek_template, deepseek_v4_template
from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.checkpoints.vocabulary import Vocabulary
from moeray.workers.errors import UserError

Message = Mapping[str, Any]


class Verbatim(str):
    """An input whose markers are meant. Users' text in it has to be quoted already."""


class Arguments(dict[str, Any]):
    """A call's arguments. Templates take them for a mapping or for JSON text, and these are both.

    As text they keep the model's own spacing, so a turn that comes back is found in the cache.
    """

    def __init__(self, values: Mapping[str, Any], text: str) -> None:
        super().__init__(values)
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __add__(self, other: str) -> str:
        return self._text + other

    def __radd__(self, other: str) -> str:
        return other + self._text


def template_of(vocabulary: Vocabulary) -> str | None:
    """The checkpoint's own, or else ours if its format is known."""
    if vocabulary.chat_template:
        return vocabulary.chat_template
    if vocabulary.chat_format:
        return deepseek_v4_template.TEMPLATES[vocabulary.chat_format]
    added = {token["content"] for token in json.loads(vocabulary.tokenizer_json)["added_tokens"]}
    return deepseek_template.TEMPLATE if added.issuperset(deepseek_template.SIGNS) else None


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.source = source = override or template_of(tokenizer.vocabulary) or ""
        try:
            self._template = _compiled(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Give a correct one with --chat-template."
            ) from None

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        return self._tokenizer.unquote(self.quoted(messages, **variables))

    def quoted(self, messages: Sequence[Message], /, **variables: Any) -> str:
        """For the tokenizer's `encode`, which then finds no markers but the template's own."""
        if self._template is None:
            raise UserError(
                "This model has no chat template. Use /v1/completions, or give one with "
                "--chat-template."
            )
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        # Templates expect an absent field, and would print a null one.
        messages = [{k: v for k, v in message.items() if v is not None} for message in messages]
        try:
            inputs = self._quoted({**defaults, **variables, "messages": messages})
            for message in inputs["messages"]:
                self._restore_thought(message)
            return self._template.render({**inputs, **self._tokenizer.vocabulary.named_tokens})
        except Exception as error:  # a template can raise whatever Python can
            cause = self._tokenizer.unquote(str(error))
            raise UserError(f"The chat template rejected these messages: {cause}") from None

    def _restore_thought(self, message: dict[str, Any]) -> None:
        """Some clients send a thought back inside the answer, and templates look for it there."""
        content = message.get("content")
        if message.get("role") != "assistant" or "reasoning_content" in message:
            return
        if isinstance(content, str) and content.lstrip().startswith(self._tokenizer.quote(THINK)):
            for tag in (THINK, THOUGHT):
                content = content.replace(self._tokenizer.quote(tag), tag, 1)
            message["content"] = content

    def _quoted(self, value: Any) -> Any:
        checkpoint()
        if isinstance(value, Verbatim):
            return str(value)
        if isinstance(value, Arguments):
            return Arguments(self._quoted(dict(value)), self._quoted(str(value)))
        if isinstance(value, str):
            return self._tokenizer.quote(value)
        if isinstance(value, Mapping):
            return {self._quoted(key): self._quoted(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._quoted(item) for item in value]
        return value


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(SandboxedEnvironment):
    """Templates may change lists, as those in GGUF files do. They only have copies of inputs."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        """DeepSeek V3.2's template reads this for each pair of messages, so the check shows."""
        if type(obj) is LoopContext and attribute == "index0":
            return obj.index0
        return super().getattr(obj, attribute)


def _compiled(source: str) -> jinja2.Template:
    """With a checkpoint in each of its loops."""
    environment = _environment()
    environment.filters["checkpoint"] = jinja2.pass_context(lambda *_: checkpoint())
    tree = environment.parse(source)
    for loop in list(tree.find_all(nodes.For)):
        pause = nodes.Filter(nodes.Const(None), "checkpoint", [], [], None, None)
        loop.body.insert(0, nodes.ExprStmt(pause).set_lineno(loop.lineno))
    tree.set_environment(environment)
    return environment.from_string(tree)


def _environment() -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML and sorts keys."""
        if isinstance(value, Arguments):
            return str(value)
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
