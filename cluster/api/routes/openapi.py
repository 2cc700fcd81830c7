"""The OpenAPI document. Routes read their own bodies, so FastAPI has to be told their schemas."""

from fastapi import FastAPI
from pydantic import BaseModel

from moeray.cluster.api.requests.foreign import SPELLINGS
from moeray.cluster.fields import Json


def takes(schema: type[BaseModel]) -> Json:
    """A route's `openapi_extra`."""
    references = f"#/components/schemas/{schema.__name__}.{{model}}"
    document = schema.model_json_schema(ref_template=references)
    fields = document.get("properties", {})
    for first, *others in SPELLINGS.values():
        fields |= dict.fromkeys(others, fields[first]) if first in fields else {}
    content = {"application/json": {"schema": document}}
    refusal = {"description": "An error, in the API's own shape"}
    return {
        "requestBody": {"required": True, "content": content},
        "responses": {"default": refusal},
    }


def gather_schemas(app: FastAPI) -> None:
    """Move each body's definitions to where its references point. FastAPI keeps the result."""
    document = app.openapi()
    shared = document.setdefault("components", {}).setdefault("schemas", {})
    for operation in (op for path in document["paths"].values() for op in path.values()):
        if body := operation.get("requestBody"):
            schema = body["content"]["application/json"]["schema"]
            for name, definition in schema.pop("$defs", {}).items():
                shared[f"{schema['title']}.{name}"] = definition
