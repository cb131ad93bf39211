"""The answers that the Rust tests expect of templates' expressions are Jinja's own."""

import json
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

ANSWERS = Path(__file__).parents[2] / "crates/text/src/jinja/expressions.json"


def test_the_expected_answers_are_those_of_transformers():
    for expression, answer in json.loads(ANSWERS.read_text()).items():
        rendered, _ = render_jinja_template([[]], chat_template="{{ " + expression + " }}")
        assert rendered == [answer], expression
