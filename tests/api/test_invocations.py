"""SageMaker's route."""

import pytest

from helpers.harness import Server
from helpers.pooling import encoder

HELLO = [{"role": "user", "content": "Hello"}]


def assert_answers_as(server, path, **body):
    first, second = (server.post(route, request_id="a", **body) | {"created": 0} for route in ["/invocations", path])
    assert first == second


def test_a_language_model(server):
    assert server.send("/ping", b"").status == 200
    assert_answers_as(server, "/v1/completions", prompt="a", seed=1, max_tokens=3)
    assert_answers_as(server, "/v1/chat/completions", messages=HELLO, seed=1, max_tokens=3)
    assert server.send("/invocations", {"prompt": "a", "stream": True}).read().endswith(b"data: [DONE]\n\n")
    assert server.send("/invocations", {"prompt": "a", "other": 1}).getheader("x-tokenmill-ignored-fields") == "other"
    assert "messages or prompt" in server.refused("/invocations", {"inputs": "a"})["message"]
    assert server.send("/invocations", {"prompt": "a"}, {"X-Amzn-SageMaker-Adapter-Identifier": "lost"}).status == 404


@pytest.mark.parametrize(
    ("architecture", "path", "task"),
    [("BertModel", "/v1/embeddings", "token_embed"), ("BertForSequenceClassification", "/classify", "token_classify")],
)
def test_a_pooling_model(tmp_path, architecture, path, task):
    with Server(*encoder(tmp_path, architectures=[architecture], num_labels=1)) as server:
        assert_answers_as(server, path, input="a")
        assert_answers_as(server, path, messages=HELLO)
        assert_answers_as(server, "/pooling", input="a", task=task)
        assert_answers_as(server, "/rerank", query="a", documents=["b"])
        assert_answers_as(server, "/score", queries="a", documents=["b"])
