"""A Llama with scripted replies. The last character of the last message is the key into SCRIPTS."""

import json

import numpy as np
from ml_dtypes import bfloat16
from tokenizers import Tokenizer, pre_tokenizers

from helpers import tiny

PARIS = '{"city": "Paris"}'
ROME = '{"city": "Rôme", "days": 2}'
SCRIPTS = {
    "h": f'Let me look.\n<tool_call>\n{{"name": "weather", "arguments": {PARIS}}}\n</tool_call>\n'
    f'<tool_call>\n{{"name": "weather", "arguments": {ROME}}}\n</tool_call>',
    "l": f'{{"name": "weather", "parameters": {PARIS}}}',
    "m": f'[TOOL_CALLS][{{"name": "weather", "arguments": {PARIS}}}]',
    "c": '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo", "days": 1',
    "t": "<think>\nSix sevens, so\n</think>\n\nIt is 42.",
    "s": "It is sunny.",
    "x": '<img src=x onerror="document.title=1"><b>bold</b>',
}
TEMPLATE = (
    "{# MARK #}{% for tool in tools or [] %}[tool]{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}[call]{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{{ messages[-1].content[-1] }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
WIDTH = 512
CITY = {"type": "string", "maxLength": 8}
PARAMETERS = {"type": "object", "properties": {"city": CITY, "days": {"enum": [1, 2]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "The forecast", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": WEATHER}, {"type": "function", "function": {"name": "clock"}}]


def write(folder, mark="<tool_call>", *, scripts=SCRIPTS, template=TEMPLATE, settings=None):
    """`mark` goes into the chat template, from which the server detects the tool call format."""
    described = json.loads(tiny.tokenizer().to_str())
    vocabulary = described["model"]["vocab"]
    successors = {}
    vocabulary["[TOOL_CALLS]"] = len(vocabulary)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    for cue, script in scripts.items():
        last = vocabulary[cue]
        rest = spell(script.removeprefix("[TOOL_CALLS]"))[0][0]
        if script.startswith("[TOOL_CALLS]"):
            successors[last] = vocabulary["[TOOL_CALLS]"]
            last = successors[last]
        while rest:
            # Each piece is a token that is used once, so that it has one successor.
            size = next(
                (size for size in range(4, len(rest) - 8) if rest[:size] not in vocabulary),
                len(rest),
            )
            token = vocabulary.setdefault(rest[:size], len(vocabulary))
            # Scripts may share only their last piece.
            assert token not in successors
            successors[last] = token
            last = token
            rest = rest[size:]
    config = tiny.CONFIG | {"vocab_size": len(vocabulary), "hidden_size": WIDTH, "num_attention_heads": 8}
    config |= settings or {}
    tensors = {name: np.full_like(tensor, "norm" in name) for name, tensor in tiny.weights(config).items()}
    tensors["model.embed_tokens.weight"] = np.eye(len(vocabulary), config["hidden_size"], dtype=bfloat16)
    for token in range(len(vocabulary)):
        tensors["lm_head.weight"][successors.get(token, tiny.EOS), token] = 2
    tiny.write(folder, config, tensors)
    tokenizer = Tokenizer.from_str(json.dumps(described))
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(template.replace("MARK", mark))
    return folder


def asking(cue):
    return [{"role": "user", "content": f"Say {cue}"}]
