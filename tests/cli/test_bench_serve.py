"""bench serve, against tokenmill and against a server that records its requests."""

import json
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from helpers.harness import Server, refusal, run


@pytest.fixture
def bench(tmp_path):
    """Runs the benchmark on a port, and gives its result file."""

    def result(port, flags, *more):
        run("bench", "serve", "--port", port, "--result-filename", tmp_path / "out", *flags.split(), *more)
        return json.loads((tmp_path / "out").read_text())

    return result


class Recorder(BaseHTTPRequestHandler):
    """Has no /tokenize, and fails a prompt of "fail"."""

    def do_GET(self):
        self.reply(self.server.statuses.pop() if self.server.statuses else 200, '{"data": [{"id": "first"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize" or body.get("prompt") == "fail":
            return self.reply(404, "missing")
        self.server.requests[self.headers["X-Request-Id"].rpartition("-")[2]] = body | {"path": self.path}
        reply = json.dumps({"choices": [{"text": "hi"}], "usage": {"prompt_tokens": 2, "completion_tokens": 1}})
        self.reply(200, f"data: {reply}\n\n" if body.get("stream") else reply)

    def reply(self, status, text):
        self.send_response(status)
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def recorder():
    with ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.socket.listen(64)
        server.requests, server.statuses, server.port = {}, [], server.server_port
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_bench_serve(server, tmp_path):
    flags = ["--port", server.port, "--num-prompts", 20, "--random-input-len", 30, "--random-output-len", 7]
    flags += ["--request-rate", 500, "--metric-percentiles", "50,99.9", "--result-filename", tmp_path / "out"]
    assert "TTFT" in run("bench", "serve", *flags).stdout
    result = json.loads((tmp_path / "out").read_text())
    assert (result["completed"], result["total_input_tokens"], result["total_output_tokens"]) == (20, 600, 140)
    assert 0 < result["p50_ttft_ms"] <= result["p99.9_ttft_ms"]
    run("bench", "serve", *flags, "--backend", "openai-chat", "--max-concurrency", 3)
    assert "nothing" in refusal("bench", "serve", *flags, "--model", "nothing")


@pytest.mark.parametrize("backend", ["openai --logprobs 2", "openai-chat --logprobs 2", "openai-responses"])
def test_each_api_that_generates_takes_the_sampling_flags(bench, server, backend):
    flags = "--num-prompts 4 --random-input 8 --random-output 5 --max-concurrency 2 --save-detailed"
    flags += " --min-p 0.01 --frequency-penalty -0.1 --presence-penalty 0.1 --repetition-penalty 1.1 --temperature 0"
    result = bench(server.port, f"{flags} --backend {backend}", "--extra-body", '{"logit_bias": {"70": 100}}')
    assert result["output_lens"] == [5] * 4 and result["errors"] == [""] * 4 and all(result["generated_texts"])
    assert 1 <= result["max_concurrent_requests"] <= 2 and 0 < result["max_output_tokens_per_s"] < 20.1
    for ttft, itls, latency in zip(result["ttfts"], result["itls"], result["latencies"], strict=True):
        assert ttft + sum(itls) == pytest.approx(latency)


def test_prefix_workloads_hit_the_cache_and_warmups_do_not_fill_it(bench, server):
    def hits(flags):
        before = server.metric("prefix_cache_hits_total")
        result = bench(server.port, f"--max-concurrency 1 --num-warmups 1 --output-len 1 {flags}")
        return result["total_input_tokens"], server.metric("prefix_cache_hits_total") - before

    assert hits("--seed 71 --num-prompts 3 --random-prefix-len 64 --random-input-len 40") == (3 * 104, 2 * 64)
    flags = "--seed 72 --dataset-name prefix_repetition --num-prompts 7 --prefix-repetition-num-prefixes 2"
    assert hits(f"{flags} --prefix-repetition-prefix-len 32 --prefix-repetition-suffix-len 40") == (6 * 72, 4 * 32)


def test_embeddings_and_reranking(bench, model):
    sizes = "--num-prompts 7 --random-batch-size 3 --random-input-len"
    with Server(model, "--runner", "pooling") as server:
        result = bench(server.port, f"--backend openai-embeddings {sizes} 20")
        assert (result["completed"], result["total_input_sequences"], result["total_input_tokens"]) == (3, 7, 140)
        assert "p99_e2el_ms" in result and "mean_ttft_ms" not in result and "output_throughput" not in result
        assert bench(server.port, f"--endpoint /v1/embeddings {sizes} 600")["total_input_tokens"] == 7 * 512
        result = bench(server.port, f"--backend vllm-rerank --dataset-name random-rerank {sizes} 20")
        assert (result["completed"], result["total_input_sequences"]) == (3, 7) and result["total_input_tokens"] > 0


def test_a_query_with_its_documents(bench, recorder):
    flags = "--dataset-name random-rerank --num-prompts 5 --random-batch-size 3 --random-input-len 20"
    bench(recorder.port, f"{flags} --backend vllm-rerank")
    first, last = recorder.requests["0"], recorder.requests["1"]
    assert first["path"] == "/v1/rerank" and first["query"] == last["query"] and len(last["documents"]) == 2
    assert [len(text.split()) for text in [first["query"], *first["documents"]]] == [9] * 4
    bench(recorder.port, f"{flags} --backend openai-embeddings --no-reranker")
    first, last = recorder.requests["0"]["input"], recorder.requests["1"]["input"]
    assert first[0] == last[0] and [len(text.split()) for text in first + last] == [20] * 6


def test_lengths_and_adapters(bench, recorder):
    flags = "--num-prompts 20 --random-input-len 10 --lora-modules a b --lora-assignment round-robin"
    bench(recorder.port, flags, "--random-range-ratio", '{"input": 0, "output": 0.5}')
    requests = [recorder.requests[str(index)] for index in range(20)]
    assert [request["model"] for request in requests] == ["a", "b"] * 10
    assert {len(request["prompt"].split()) for request in requests} == {10}
    lengths = Counter(request["max_tokens"] for request in requests)
    assert len(lengths) > 5 and min(lengths) >= 64 and max(lengths) <= 192


def test_a_file_in_order_with_a_failure_after_a_slow_start(bench, recorder, tmp_path):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps({"prompt": text, "output_tokens": 3}) + "\n" for text in ["a", "fail", "c"]))
    recorder.statuses.append(503)
    flags = "--dataset-name custom --disable-shuffle --no-oversample --custom-output-len -1 --save-detailed"
    result = bench(recorder.port, f"{flags} --ready-check-timeout-sec 60 --dataset-path {path}")
    assert result["generated_texts"] == ["hi", "", "hi"] and "404" in result["errors"][1] and result["failed"] == 1
    assert (recorder.requests["2"]["prompt"], recorder.requests["2"]["max_tokens"]) == ("c", 3)


def test_result_files_are_named_as_vllms_and_can_be_appended_to(recorder, tmp_path):
    flags = ["bench", "serve", "--port", recorder.port, "--num-prompts", 2, "--result-dir", tmp_path / "new"]
    run(*flags, "--save-result", "--label", "a", "--model", "org/name", "--request-rate", 900, "--max-concurrency", 2)
    [path] = (tmp_path / "new").glob("a-900.0qps-concurrency2-name-*.json")
    flags += ["--append-result", "--result-filename"]
    first = path.read_text()
    run(*flags, path, "--ramp-up-strategy", "linear", "--ramp-up-start-rps", 500, "--ramp-up-end-rps", 900)
    run(*flags, path, "--metadata", "tp=2")
    assert path.read_text().startswith(first)
    second, third = map(json.loads, path.read_text().removeprefix(first).splitlines())
    assert (second["ramp_up_end_rps"], third["tp"]) == (900, "2")
    path.write_text('{"prompt": "mine"}')
    assert path.name in refusal(*flags, path) and path.read_text() == '{"prompt": "mine"}'


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--backend vllm-rerank", "random-rerank"),
        ("--random-batch-size 2", "openai-embeddings"),
        ("--dataset-name prefix_repetition --num-prompts 3", "num-prefixes"),
        ("--dataset-name random-rerank --backend openai-embeddings --no-reranker", "at least 2"),
        ("--num-prompts 1M --random-input-len 1M", "memory"),
    ],
)
def test_flags_that_do_not_go_together(recorder, flags, says):
    assert says in refusal("bench", "serve", "--port", recorder.port, *flags.split())
