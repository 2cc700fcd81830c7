"""A schema as pydantic or zod writes it, in the keywords that llguidance enforces.

What fits the result also fits the original, unless that is not `strict`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from moeray.cluster.offload import checkpoint
from moeray.cluster.text import schemas
from moeray.cluster.text.parts import Json

_DATE = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_HOST = r"([A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?\.)+[A-Za-z]{2,}"
# For where llguidance's own cannot be used: in keys, and in strings that are written bare.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"([A-Za-z0-9_+-]+\.)*[A-Za-z0-9_+-]+@{_HOST}",
    "uri": r"[a-z][a-z0-9+.-]*:[A-Za-z0-9._~:/?#@!$&'()*+,;=%-]+",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_KNOWN_FORMATS = (*FORMATS, "duration", "hostname", "ipv4", "ipv6")  # any other only annotates
_UUID = re.compile(r"uuid\d|guid")
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_NO_BOUND = 1e30  # beyond it, a bound only says how large a float can be
_TABLES = ("properties", "patternProperties", "$defs", "definitions")
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties", *schemas.COMBINERS)


def enforceable(root: Mapping[str, Any], strict: bool) -> Json:
    def rewritten(node: Any) -> Any:
        checkpoint()
        if isinstance(node, list):
            return list(map(rewritten, node))
        if not isinstance(node, Mapping):
            return node
        own = _with_regular_patterns(_with_keys_spelled_out(_with_known_format(node), root), strict)
        if not strict and "$ref" in own and len(schemas.branches({"$ref": own["$ref"]}, root)) < 2:
            del own["$ref"]  # it leads nowhere
        for key, side in _BOUNDS.items():
            if isinstance(own.get(key), int | float) and side * own[key] > _NO_BOUND:
                del own[key]
        for key in own.keys() & _NESTED:
            own[key] = rewritten(own[key])
        for key in own.keys() & _TABLES:
            if isinstance(own[key], Mapping):
                own[key] = {name: rewritten(inner) for name, inner in own[key].items()}
        return own

    return rewritten(root)


def string_patterns(schema: Mapping[str, Any]) -> list[str]:
    """A string has to match each of them whole."""
    patterns = [FORMATS[form]] if (form := str(schema.get("format"))) in FORMATS else []
    if isinstance(given := schema.get("pattern"), str):
        ends = given.endswith("$") and not given.endswith(r"\$")
        before, after = "(?s:.*)" * (not given.startswith("^")), "(?s:.*)" * (not ends)
        inner = given.removeprefix("^").removesuffix("$" * ends)
        patterns.append(f"(?:{inner})" if "|" in inner else f"{before}{inner}{after}")
    if schema.keys() & {"minLength", "maxLength"}:
        patterns.append(f"(?s:.){{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}}")
    return patterns


def _with_known_format(node: Mapping[str, Any]) -> Json:
    own = dict(node)
    if _UUID.fullmatch(form := str(own.get("format"))):
        own["format"] = "uuid"
    elif form not in _KNOWN_FORMATS:
        own.pop("format", None)
    return own


def _with_keys_spelled_out(own: Json, root: Any) -> Json:
    """`propertyNames`, where it says which keys a record has."""
    names, values = own.get("propertyNames"), own.get("additionalProperties", True)
    if not isinstance(names, Mapping):
        return own
    rest = {key: value for key, value in own.items() if key != "propertyNames"}
    if not names.keys() - {"type", "title", "description"}:
        return rest
    if own.get("properties") or own.get("patternProperties"):
        return own
    rest["additionalProperties"] = False
    if words := schemas.words(names, root):
        return rest | {"properties": dict.fromkeys(words, values)}
    # zod gives a format together with its pattern.
    patterns = string_patterns({k: v for k, v in names.items() if k != "format"})
    patterns = patterns or string_patterns(_with_known_format(names))
    return rest | {"patternProperties": {f"^{patterns[0]}$": values}} if len(patterns) == 1 else own


def _with_regular_patterns(own: Json, strict: bool) -> Json:
    """No grammar can look ahead or back. An alternative that would need to is never taken."""
    irregular = _is_irregular(own)
    if irregular and own.get("format") == "email":
        own["pattern"] = f"^{FORMATS['email']}$"
    elif irregular and not strict:
        del own["pattern"]
    table = own.get("patternProperties")
    if not strict and isinstance(table, Mapping) and not all(map(_compiles, table)):
        del own["patternProperties"]
        own.pop("additionalProperties", None)
    options = [option for option in schemas.listed(own, "anyOf") if option != {"not": {}}]
    if options := [option for option in options if not (strict and _is_irregular(option))]:
        own["anyOf"] = options
    return own


def _is_irregular(node: Any) -> bool:
    return isinstance(node, Mapping) and "pattern" in node and not _compiles(node["pattern"])


def _compiles(pattern: Any) -> bool:
    checkpoint()
    schema = json.dumps({"type": "string", "pattern": pattern})
    return not LLMatcher.validate_grammar(f"start: %json {schema}")
