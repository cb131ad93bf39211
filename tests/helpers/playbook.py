"""A scripted model that works through a task with tools. What it last read decides its reply."""

import json
import string

from helpers import scripted

LOST = "I am lost."
# With one small head, an agent's long prompt is quick.
SETTINGS = {
    "hidden_size": 768,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 1 << 17,
}
# It renders all that a real template does, so that prompts have their real lengths and prefixes.
TEMPLATE = """\
{%- set state = namespace(cue="?") -%}
{%- if tools %}[tools]{% for tool in tools %}{{ tool | tojson }}{% endfor %}[end]{% endif -%}
{%- for message in messages -%}
  [{{ message.role }}]
  {%- if message.role == "assistant" -%}
    {{ state.cue }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif -%}
  {%- elif message.role in ["user", "tool"] -%}
    {%- set state.cue = "?" -%}
    {%- for cue, text in CUES if text in message.content %}{% set state.cue = cue %}{% endfor -%}
  {%- endif -%}
  {{ message.content }}
  {%- for call in message.tool_calls or [] -%}
    {{ '<tool_call>\\n{"name": "' ~ call.function.name ~ '", "arguments": ' -}}
    {{ call.function.arguments | tojson }}{{ '}\\n</tool_call>' }}
  {%- endfor -%}
  <|end|>
{%- endfor -%}
{%- if add_generation_prompt %}[assistant]{{ state.cue }}{% endif -%}
"""


def call(name, /, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def write(folder, steps):
    """`steps` maps a text to the reply to a user's message or a tool result that holds it. The last match counts."""
    cues = dict(zip(string.ascii_uppercase, steps))
    scripts = {cue: steps[text] for cue, text in cues.items()} | {"?": LOST}
    template = TEMPLATE.replace("CUES", json.dumps(list(cues.items())))
    return scripted.write(folder, scripts=scripts, template=template, settings=SETTINGS)
