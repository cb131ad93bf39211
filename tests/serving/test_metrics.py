"""The HTTP and speculation metrics of vLLM's dashboards."""

import http.client
import json

from helpers import tiny
from helpers.harness import Server, until


def series(server, name, *labels):
    samples = [sample for sample in server.samples() if sample.name == name]
    return {tuple(sample.labels[label] for label in labels): sample.value for sample in samples}


def test_http_requests_are_counted_by_route_and_streams_to_their_end(model):
    body = {"prompt": "a", "max_tokens": 100, "ignore_eos": True, "stream": True}
    with Server(model) as server:
        streamed = server.send("/v1/completions", body).read()
        until(lambda: series(server, "http_requests_total"))
        assert series(server, "http_response_size_bytes_sum", "handler") == {("/v1/completions",): len(streamed)}
        assert series(server, "http_request_size_bytes_sum", "handler") == {("/v1/completions",): len(json.dumps(body))}
        seconds = series(server, "http_request_duration_seconds_sum", "handler", "method")["/v1/completions", "POST"]
        assert seconds >= server.metric("e2e_request_latency_seconds_sum")

        assert server.send("/v1/completions", {"n": 0}).getheader("content-length")
        for path in ["/health", "/one", "/two", "/v1/models/one", "/v1/models/two"]:
            server.send(path).read()
        connection = http.client.HTTPConnection("127.0.0.1", server.port)
        connection.request("BREW", "/tokenize")
        assert connection.getresponse().status == 405
        assert series(server, "http_requests_total", "handler", "method", "status") == {
            ("/v1/completions", "POST", "2xx"): 1,
            ("/v1/completions", "POST", "4xx"): 1,
            ("/v1/models/{*name}", "GET", "4xx"): 2,
            ("/tokenize", "other", "4xx"): 1,
            ("none", "GET", "4xx"): 2,
        }
        assert series(server, "http_request_duration_highr_seconds_count") == {(): 7}


def test_drafts_are_counted_by_position(model):
    def counts():
        return [
            server.metric(f"spec_decode_num_{name}_total") for name in ["drafts", "draft_tokens", "accepted_tokens"]
        ]

    def per_position(kind):
        name = f"spec_decode_num_{kind}_tokens_per_pos_total"
        return [server.metric(name, position=str(position)) for position in range(3)]

    only_a = {"allowed_token_ids": [tiny.tokenizer().token_to_id("a")], "max_tokens": 30}
    with Server(model, "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}') as server:
        assert counts() == per_position("accepted") == [0, 0, 0]
        # The prompt makes the first draft wrong, and the output then makes the others right.
        server.post("/v1/completions", prompt="xyabcd xy", **only_a)
        drafts, drafted, accepted = counts()
        assert 0 < accepted < drafted and 1 + drafts + accepted <= 30
        assert (sum(per_position("verified")), sum(per_position("accepted"))) == (drafted, accepted)
        assert per_position("verified")[0] == drafts > per_position("accepted")[0] >= per_position("accepted")[2]


def test_the_cache_hits_of_embeddings_are_counted(model):
    with Server(model, "--runner", "pooling") as server:
        for _ in range(2):
            server.post("/v1/embeddings", input=tiny.TOKENS)
        names = ["prefix_cache_queries", "prefix_cache_hits", "external_prefix_cache_queries"]
        assert [server.metric(f"{name}_total") for name in names] == [140, 64, 0]
