"""DeepSeek V4's chat formats, for checkpoints that bring a Python program and no template."""

import json

# All the wording is that which the models were trained on.
_TOOLS = """\
## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<｜DSML｜tool_calls>" block like the following:

<｜DSML｜tool_calls>
<｜DSML｜invoke name="$TOOL_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$TOOL_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types (numbers, \
booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning inside \
<think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{% for tool in tools %}
{{ tool.function | tojson }}
{% endfor %}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""
_ABSOLUTE = """\
Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked."""
_BEYOND = """\
Beyond maximum — exhaustive, relentless, and uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: \
exhaustively decompose the problem into its most fundamental components, trace every causal chain \
to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and \
are certain that no assumption remains unchecked and no error remains undiscovered."""

# Each version sets `thinks`, `effort` and `system_marker` before this.
_BODY = r"""
{%- set place = namespace(first=0, question=-1) -%}
{%- for m in messages -%}
  {%- if m.role == 'system' and place.first == loop.index0 and (loop.first or not system_marker) -%}
    {%- set place.first = loop.index -%}
  {%- elif m.role in ('user', 'system') -%}
    {%- set place.question = loop.index0 - place.first -%}
  {%- endif -%}
{%- endfor -%}
{%- set keeps = drop_thinking is false or tools or 'tool' in messages | map(attribute='role') -%}

{{- '<｜begin▁of▁sentence｜>' -}}
{{- system_marker if thinks or tools or place.first -}}
{{- 'Reasoning Effort: ' ~ effort ~ '\n\n' if thinks and effort -}}
{{- messages[:place.first] | selectattr('content') | join('\n\n', 'content') -}}
{%- if tools %}{{ '\n\n' }}TOOLS{% endif -%}

{%- set turn = namespace(is_users=false) -%}
{%- for m in messages[place.first:] -%}
  {%- if m.role == 'assistant' -%}
    {%- set turn.is_users = false -%}
    <｜Assistant｜>
    {{- '<think>' ~ m.reasoning_content if thinks and (keeps or loop.index0 > place.question) -}}
    </think>{{ m.content -}}
    {%- if m.tool_calls -%}
      {{- '\n\n<｜DSML｜tool_calls>\n' -}}
      {%- for call in m.tool_calls -%}
        {{- '<｜DSML｜invoke name="' ~ call.function.name ~ '">\n' -}}
        {%- for key, value in call.function.arguments | items -%}
          <｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
          {{- value if value is string else value | tojson }}</｜DSML｜parameter>
          {{- '\n' if not loop.last -}}
        {%- endfor -%}
        {{- '\n</｜DSML｜invoke>\n' -}}
      {%- endfor -%}
      </｜DSML｜tool_calls>
    {%- endif -%}
    <｜end▁of▁sentence｜>
  {%- elif m.role == 'system' and system_marker -%}
    {%- set turn.is_users = false -%}
    {{- system_marker ~ m.content -}}
  {%- else -%}
    {{- '\n\n' if turn.is_users else '<｜User｜>' -}}
    {%- set turn.is_users = true -%}
    {{- '<tool_result>' ~ m.content ~ '</tool_result>' if m.role == 'tool' else m.content -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}<｜Assistant｜>{{ '<think>' if thinks else '</think>' }}{% endif -%}
""".replace("TOOLS", _TOOLS)

_V4 = """
{%- set thinks = thinking | default(enable_thinking) | default(false) -%}
{%- set effort = EFFORTS.get(reasoning_effort | default(none)) -%}
{%- set system_marker = '' -%}
"""
_V4_1 = """
{%- set thinks = thinking | default(enable_thinking) | default(true) -%}
{%- set level = reasoning_effort | default('high', true) -%}
{%- set level = {'low': 50, 'high': 75, 'max': 100}.get(level, level) -%}
{%- if level not in range(1, 101) -%}
  {{- raise_exception('reasoning_effort must be low, high, max, or a number from 1 to 100.') -}}
{%- endif -%}
{%- set effort = level ~ ' (range 1-100, the higher the value, the more thorough the reasoning)' -%}
{%- set system_marker = '<｜System｜>' -%}
"""


def _v4(**efforts: str) -> str:
    return _V4.replace("EFFORTS", json.dumps(efforts, ensure_ascii=False)) + _BODY


TEMPLATES = {  # by `Vocabulary.chat_format`
    "deepseek-v4": _v4(max=_ABSOLUTE),
    "deepseek-v4-0731": _v4(high=_ABSOLUTE, max=_BEYOND),
    "deepseek-v4.1": _V4_1 + _BODY.replace("DSML｜tool_", "DSML｜").replace("DSML｜", "DSML｜ "),
}
