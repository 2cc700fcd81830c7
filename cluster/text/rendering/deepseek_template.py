"""DeepSeek V3.2's chat format. Its makers publish a Python program for it, and no template."""

SIGNS = ("｜DSML｜", "<｜User｜>", "<｜Assistant｜>")  # in the vocabularies of V3.2 and later

# The wording is that which the model was trained on.
_TOOLS = """\
## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "<｜DSML｜function_calls>" block like the following as part \
of your reply to the user:
<｜DSML｜function_calls>
<｜DSML｜invoke name="$FUNCTION_NAME">
<｜DSML｜parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</｜DSML｜parameter>
...
</｜DSML｜invoke>
<｜DSML｜invoke name="$FUNCTION_NAME2">
...
</｜DSML｜invoke>
</｜DSML｜function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists \
and objects should use JSON format. The "string" attribute should be set to "true" for string type \
parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

<｜DSML｜function_calls>
...
</｜DSML｜function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
"""

TEMPLATE = r"""
{%- set turns = messages | rejectattr('role', 'eq', 'system') | list -%}
{%- set last = namespace(question=-1) -%}
{%- for m in turns -%}
  {%- if m.role == 'user' %}{% set last.question = loop.index0 %}{% endif -%}
{%- endfor -%}

{{- '<｜begin▁of▁sentence｜>' -}}
{{- messages | selectattr('role', 'eq', 'system') | join('\n\n', 'content') -}}
{%- if tools -%}
  {{- '\n\n' }}TOOLS<functions>{{ '\n' -}}
  {%- for tool in tools %}{{ tool.function | tojson }}{{ '\n' }}{% endfor -%}
  {{- '</functions>\n' -}}
{%- endif -%}

{%- for m in turns -%}
  {%- if m.role == 'user' -%}
    {{- '<｜User｜>' ~ m.content -}}
  {%- elif m.role == 'tool' -%}
    {%- if loop.first or loop.previtem.role != 'tool' %}{{ '\n\n<function_results>' }}{% endif -%}
    {{- '\n<result>' ~ m.content ~ '</result>' -}}
    {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '\n</function_results>' }}{% endif -%}
  {%- else -%}
    {%- set thinks = thinking and loop.index0 > last.question -%}
    {{- '<think>' ~ m.reasoning_content if thinks }}</think>{{ m.content -}}
    {%- if m.tool_calls -%}
      {{- '\n\n<｜DSML｜function_calls>\n' -}}
      {%- for call in m.tool_calls -%}
        {{- '<｜DSML｜invoke name="' ~ call.function.name ~ '">\n' -}}
        {%- for key, value in call.function.arguments | items -%}
          <｜DSML｜parameter name="{{ key }}" string="{{ (value is string) | tojson }}">
          {{- value if value is string else value | tojson }}</｜DSML｜parameter>{{ '\n' -}}
        {%- endfor -%}
        {{- '</｜DSML｜invoke>\n' -}}
      {%- endfor -%}
      </｜DSML｜function_calls>
    {%- endif -%}
    <｜end▁of▁sentence｜>
  {%- endif -%}
  {%- set answered = add_generation_prompt if loop.last else loop.nextitem.role == 'assistant' -%}
  {%- if answered and m.role != 'assistant' -%}
    {{- '\n\n' if m.role == 'tool' else '<｜Assistant｜>' -}}
    {%- if loop.last %}{{ '<think>' if thinking else '</think>' }}{% endif -%}
  {%- endif -%}
{%- endfor -%}
""".replace("TOOLS", _TOOLS)
