"""Formats of reasoning and tool calls are derived from the template. All but harmony are made up for this test."""

import json

import jsonschema
import pytest

from helpers import tiny
from helpers.chat import calls, chat_and_stream
from helpers.harness import Server
from helpers.scripted import PARAMETERS, TOOLS

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for m in messages %}<|start|>{{ m.role }}"
    "{% if m.role == 'user' %}\n{{ m.content }}{% else %}{% set calls = m.tool_calls or [] %}REPLY{% endif %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
PONDER = "{% if m.reasoning %}<ponder>{{ m.reasoning }}</ponder>{% endif %}{{ m.content }}"
EACH_ARGUMENT = "{% for key, value in c.function.arguments.items() %}"
# For each: what the template writes for a reply, its special tokens, and a reply with reasoning, text and calls.
FORMATS = {
    "objects": (
        PONDER + "{% if calls %}[USE][{% for c in calls %}"
        '{"tool": "{{ c.function.name }}", "input": {{ c.function.arguments | tojson }}}'
        "{{ '' if loop.last else ', ' }}{% endfor %}]{% endif %}",
        ["<ponder>", "</ponder>", "[USE]"],
        '<ponder>Hm</ponder>So[USE][{"tool": "weather", "input": {"city": "12", "days": 2}}, '
        '{"tool": "clock", "input": {}}]',
    ),
    "tagged": (
        PONDER
        + "{% if calls %}\n<acts>{% for c in calls %}<act id={{ c.id }} of={{ c.function.name }}>"
        + EACH_ARGUMENT
        + "<set {{ key }}>{{ value }}</set>{% endfor %}</act>{% endfor %}</acts>{% endif %}",
        ["<acts>", "</acts>"],
        "<ponder>Hm</ponder>So\n<acts><act id=a of=weather><set city>12</set><set days>2</set></act>"
        "<act id=b of=clock></act></acts>",
    ),
    "nested tags": (
        PONDER
        + "{% for c in calls %}<|do|>{{ c.function.name }}"
        + EACH_ARGUMENT
        + "|~|<{{ key }}>{{ value }}|~|</{{ key }}>{% endfor %}<|done|>{% endfor %}",
        ["<|do|>", "|~|", "<|done|>"],
        "<ponder>Hm</ponder>So<|do|>weather|~|<city>12|~|</city>|~|<days>2|~|</days><|done|><|do|>clock<|done|>",
    ),
    "own quotes": (
        PONDER
        + "{% for c in calls %}<|do|>run:{{ c.function.name }}{ "
        + EACH_ARGUMENT
        + "{{ key }}:<q>{{ value }}<q>{{ '' if loop.last else ',' }}{% endfor %}}<|done|>{% endfor %}",
        ["<ponder>", "</ponder>", "<|do|>", "<q>", "<|done|>"],
        "<ponder>Hm</ponder>So<|do|>run:weather{city:<q>12<q>,days:2}<|done|><|do|>run:clock{}<|done|>",
    ),
    "python": (
        PONDER
        + "{% if calls %}[{% for c in calls %}{{ c.function.name }}("
        + EACH_ARGUMENT
        + "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}{% endfor %})"
        "{{ '' if loop.last else ', ' }}{% endfor %}]{% endif %}",
        [],
        "<ponder>Hm</ponder>So[weather(city='12', days=2), clock()]",
    ),
    "messages": (
        "{% if m.reasoning %}<|aside|>{{ m.reasoning }}<|end|><|start|>assistant{% endif %}"
        "{% if m.content %}<|say|>{{ m.content }}{% endif %}"
        "{% for c in calls %}{{ '<|end|><|start|>assistant' if m.content or not loop.first }}"
        "<|do|>{{ c.function.name }}<|with|>{{ c.function.arguments | tojson }}{% endfor %}",
        ["<|start|>", "<|aside|>", "<|say|>", "<|do|>", "<|with|>"],
        "<|aside|>Hm<|end|><|start|>assistant<|say|>So<|end|><|start|>assistant"
        '<|do|>weather<|with|>{"city": "12", "days": 2}<|end|><|start|>assistant<|do|>clock<|with|>{}',
    ),
    "harmony": (
        "<|channel|>final<|message|>{{ m.content }}",
        ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>"],
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary<|message|>So<|end|>"
        '<|start|>assistant<|channel|>commentary to=functions.weather<|message|>{"city": "12", "days": 2}<|end|>'
        "<|start|>assistant to=functions.clock<|channel|>commentary json<|message|>{}",
    ),
}
MESSAGES = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module", params=FORMATS)
def format_server(request, tmp_path_factory):
    """A model with random weights. Its last token is the format's whole reply."""
    reply_template, special_tokens, reply = FORMATS[request.param]
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens(special_tokens)
    tokenizer.add_tokens([reply])
    config = tiny.CONFIG | {"vocab_size": tokenizer.get_vocab_size()}
    folder = tiny.write(tmp_path_factory.mktemp("model"), config, generation={"eos_token_id": tiny.EOS})
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("REPLY", reply_template))
    with Server(folder, "--served-model-name", "tiny") as running:
        running.reply_token = str(tokenizer.token_to_id(reply))
        yield running


def sample(server, **fields):
    fields |= {"max_tokens": 400, "logit_bias": {server.reply_token: -100}}
    return chat_and_stream(server, messages=MESSAGES, extra_body={"thinking_token_budget": 9}, **fields)


def test_a_reply_is_split_into_its_parts(format_server):
    bias = {format_server.reply_token: 100}
    choice = chat_and_stream(format_server, messages=MESSAGES, tools=TOOLS, max_tokens=1, logit_bias=bias)
    assert (choice.message.reasoning, choice.message.content) == ("Hm", "So")
    found = [(name, json.loads(arguments)) for name, arguments in calls(choice)]
    assert found == [("weather", {"city": "12", "days": 2}), ("clock", {})]


@pytest.mark.parametrize("seed", range(3))
def test_a_constraint_holds_after_the_reasoning(format_server, seed):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": PARAMETERS}}
    message = sample(format_server, response_format=response_format, seed=seed).message
    jsonschema.validate(json.loads(message.content), PARAMETERS)


@pytest.mark.parametrize(
    "parameters",
    [
        PARAMETERS,
        {
            "properties": {
                "code": {"anyOf": [{"$ref": "#/$defs/Code"}, {"type": "null"}]},
                "sure": {"type": "boolean"},
                "codes": {"type": "array", "items": {"$ref": "#/$defs/Code"}, "maxItems": 2},
            },
            "required": ["code", "codes"],
            "$defs": {"Code": {"enum": ["10", "true"]}},
        },
        # Only JSON can enforce this one.
        {"properties": {"a b": {"type": "string", "pattern": "^[0-9]{2}$"}}, "required": ["a b"]},
    ],
)
def test_a_named_tool_is_called_within_its_schema(format_server, parameters):
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters, "strict": True}}
    for seed in range(3):
        choice = sample(format_server, tools=[tool, TOOLS[1]], tool_choice=tool, seed=seed)
        ((name, arguments),) = calls(choice)
        jsonschema.validate(json.loads(arguments), parameters)
        assert (name, choice.finish_reason, choice.message.content) == ("weather", "tool_calls", None)
