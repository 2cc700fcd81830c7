"""The ways in which a request can hold its answer to a form."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from moeray.cluster.api.errors import ApiError
from moeray.cluster.fields import Document, Fields, Many, OpenFields, Switch
from moeray.cluster.text import Constraint

ANY_OBJECT = {"type": "object"}


def _decoded(schema: Any) -> Any:
    """vLLM takes a schema as text too."""
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except RecursionError:
        raise ValueError("The schema is nested too deep") from None


Schema = Annotated[Document, BeforeValidator(_decoded)]


class Format(Fields):
    type: Literal["text", "json_object", "json_schema"]
    document: Schema | None = Field(default=None, alias="schema")
    json_schema: Document | None = None  # around the schema, or the schema itself

    @model_validator(mode="after")
    def _finds_its_schema(self) -> "Format":
        if (given := self.json_schema) is not None:
            bare = given.keys() - {"name", "description", "strict", "schema"}
            self.document = given.get("schema") or (given if bare else ANY_OBJECT)
            if not isinstance(self.document, dict):
                raise ValueError("json_schema.schema should be an object")
        if self.type == "json_schema" and self.document is None:
            raise ValueError("The type json_schema needs the field json_schema, or schema")
        return self

    @property
    def constraint(self) -> Constraint | None:
        return None if self.type == "text" else Constraint("json", self.document or ANY_OBJECT)


class StructuredOutputs(OpenFields):
    idle: ClassVar = (None, False, "")

    document: Schema | None = Field(default=None, validation_alias=AliasChoices("json"))
    json_object: Switch = False
    regex: str | None = None
    choice: Many[str] | None = None
    grammar: str | None = None

    @model_validator(mode="after")
    def _has_no_other(self) -> "StructuredOutputs":
        if asked := [name for name, value in self.others.items() if value not in self.idle]:
            raise ValueError(f"{asked[0][:100]} is not supported")
        return self


class ConstraintFields(Fields):
    response_format: Format | None = None
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Many[str] | None = None
    guided_grammar: str | None = None

    def _constraint(self, own: Format | None = None) -> Constraint | None:
        """`own` is the format in an API's own place."""
        nested = self.structured_outputs
        values: list[tuple[Any, Any]] = [
            *(("json", schema) for schema in (self.guided_json, nested.document)),
            *(("regex", pattern or None) for pattern in (self.guided_regex, nested.regex)),
            *(("choice", texts) for texts in (self.guided_choice, nested.choice)),
            *(("grammar", rules or None) for rules in (self.guided_grammar, nested.grammar)),
            ("json", ANY_OBJECT if nested.json_object else None),
        ]
        found = [Constraint(kind, value) for kind, value in values if value is not None]
        found += [
            form.constraint for form in (own, self.response_format) if form and form.constraint
        ]
        if len(found) > 1:  # a schema says more than "any object"
            found = [c for c in found if c.value != ANY_OBJECT or c.kind != "json"] or found
        if other := next((constraint for constraint in found if constraint != found[0]), None):
            raise ApiError(
                400,
                f"The answer is held to two forms, a {found[0].kind} and a {other.kind}. Send one "
                "of response_format, structured_outputs, json_schema, grammar and guided_*.",
            )
        return found[0] if found else None
