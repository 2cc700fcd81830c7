"""Chat templates, rendered as transformers renders them. A template is untrusted code."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moeray.cluster.text.tokenizer import Tokenizer
from moeray.workers.errors import UserError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, override: str | None = None) -> None:
        self._tokenizer = tokenizer
        source = override or tokenizer.vocabulary.chat_template
        try:
            self._template = _environment().from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Give a correct one with --chat-template."
            ) from None

    def encode(self, messages: Sequence[Message], /, **variables: Any) -> list[int]:
        """Only the template's own markers become control tokens; those in its inputs stay text."""
        return self._tokenizer.encode(self._quoted_prompt(messages, variables), add_bos=False)

    def render(self, messages: Sequence[Message], /, **variables: Any) -> str:
        return self._tokenizer.unquote(self._quoted_prompt(messages, variables))

    def _quoted_prompt(self, messages: Sequence[Message], variables: dict[str, Any]) -> str:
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
            return self._template.render({**inputs, **self._tokenizer.vocabulary.named_tokens})
        except Exception as error:  # a template can raise whatever Python can
            cause = self._tokenizer.unquote(str(error))
            raise UserError(f"The chat template rejected these messages: {cause}") from None

    def _quoted(self, value: Any) -> Any:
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

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        """Jinja's own escapes HTML and sorts keys."""
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = tojson
    environment.globals["raise_exception"] = raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment
