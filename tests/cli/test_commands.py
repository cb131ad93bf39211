"""complete, chat, bench and completions."""

import json
import re
import subprocess
import sys

import pytest

from helpers.harness import BINARY, refusal, run


def test_complete_prints_what_the_server_answers(model, server):
    text = server.post("/v1/completions", prompt="Once", temperature=0, max_tokens=9)["choices"][0]["text"]
    for args in [(model, "Once"), ("--model", model, "Once"), (model, "-")]:
        printed = run("complete", *args, "--temperature", 0, "--max_tokens=9", stdin="Once").stdout
        assert printed.splitlines() == (text + "\n").splitlines()


def test_chat_keeps_the_conversation(model, server):
    messages = [{"role": "system", "content": "Be brief"}]
    replies = ""
    for line in ["one", "two"]:
        messages.append({"role": "user", "content": line})
        reply = server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=5)
        messages.append(reply["choices"][0]["message"])
        replies += messages[-1]["content"] + "\n"
    flags = ["--system-prompt", "Be brief", "--temp", 0, "--max-tokens", 5]
    assert run("chat", model, *flags, stdin="one\r\n\r\ntwo\r\n").stdout.splitlines() == replies.splitlines()


def test_bench_throughput(model, tmp_path):
    flags = ["--num_prompts", 3, "--input-len", 20, "--output_len", 5, "--output-json", tmp_path / "out.json"]
    printed = run("bench", "throughput", "--model", model, *flags).stdout
    assert re.match(r"Throughput: [\d.]+ requests/s, [\d.]+ total tokens/s, [\d.]+ output tokens/s\n", printed)
    figures = json.loads((tmp_path / "out.json").read_text())
    assert (figures["num_requests"], figures["total_num_tokens"]) == (3, 75)
    assert figures["tokens_per_second"] == pytest.approx(75 / figures["elapsed_time"])


def test_bench_latency(model, tmp_path):
    flags = ["--batch-size", 2, "--num-iters", 3, "--num-iters-warmup", 1, "--output-json", tmp_path / "out.json"]
    assert run("bench", "latency", model, *flags).stdout.startswith("Avg latency: ")
    figures = json.loads((tmp_path / "out.json").read_text())
    assert len(figures["latencies"]) == 3 and figures["percentiles"]["50"] == sorted(figures["latencies"])[1]


def test_bench_gaps_and_kernels(model):
    assert re.match(r"Gaps between tokens: median \d+ ms", run("bench", "gaps", model, "--input-len", 300).stdout)
    printed = run("bench", "kernels", "--forms", "AWQ", "--rows", "1,2", "--rounds", 1).stdout
    assert re.search(r"\(AWQ\) +\d+ +\d+% +\d+ +\d+%\n$", printed)


def test_bench_kernels_drops_no_format_silently():
    assert "multiple of 256" in refusal("bench", "kernels", "--forms", "AWQ,Q4_K", "--inputs", 128)
    assert '"Q9" in --forms has no effect' in refusal("bench", "kernels", "--forms", "Q9")


def test_bench_scaling(model):
    flags = ["bench", "scaling", model, "--workloads", "2x40:2", "--cores", "1,64", "--rounds", 1]
    # A second for each barrier, against which all else is nothing.
    lines = run(*flags, "--barrier-us", 1e6).stdout.splitlines()
    assert lines[0].startswith("Simulated")
    one_core, many_cores, against_real = [line.split() for line in lines if line.startswith("2x40:2")]
    assert one_core[-2] == "0.0%"
    assert many_cores[1] == "64" and float(many_cores[2]) > 10_000
    assert float(against_real[1]) > 0 and float(against_real[2]) > 0
    assert "one rank" in refusal(*flags, "-tp", 2)
    assert "the context is 512" in refusal("bench", "scaling", model)


def test_bench_race(model, tmp_path):
    serve = f"'{BINARY}' serve '{model}' --port {{port}}"
    flags = ["--workloads", "2x9:3,1x4:2", "--rounds", 1, "--vocabulary", 200, "--output-json", tmp_path / "out.json"]
    printed = run("bench", "race", f"plain={serve}", f"small={serve} -q int8", *flags).stdout
    assert re.search(r"\n2x9:3 +plain +[\d.]+ +[\d.]+ s +[\d.]+ MiB +[\d.]+\n2x9:3 +small ", printed)
    first = json.loads((tmp_path / "out.json").read_text())["workloads"][0]
    plain, small = (server["tokens_per_second"] for server in first["servers"])
    assert first["ratio"] == pytest.approx(plain / small)
    assert "neither a folder" in refusal("bench", "race", f"lost='{BINARY}' serve ./nowhere --port {{port}}")
    assert "maximum context length" in refusal("bench", "race", f"short={serve} --max-model-len 8", *flags)
    assert "{port}" in run("bench", "race", "nameless", status=2).stderr


LOGGING_SERVER = """
import http.server, json, sys, time

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, reply={"data": [{"id": "mock"}]}):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(sys.argv[2], "a") as log:
            print(json.dumps(body), file=log)
        time.sleep(0.1 if len(body["prompt"]) > 5000 else 0)
        self.do_GET({"usage": {"total_tokens": len(body["prompt"]) + body["max_tokens"]}})

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
"""


def test_bench_race_sends_prefixes_first_and_does_not_count_them(tmp_path):
    script, log, out = (tmp_path / name for name in ["server.py", "log.jsonl", "out.json"])
    script.write_text(LOGGING_SERVER)
    server = f"mock='{sys.executable}' '{script}' {{port}} '{log}'"
    run("bench", "race", server, "--workloads", "2x5000+7:3", "--rounds", 1, "--output-json", out)
    requests = [json.loads(line) for line in log.read_text().splitlines()][-4:]
    assert [(len(body["prompt"]), body["max_tokens"]) for body in requests] == [(5000, 1)] * 2 + [(5007, 3)] * 2
    prefixes = [tuple(body["prompt"][:5000]) for body in requests]
    assert prefixes[0] != prefixes[1] and set(prefixes[:2]) == set(prefixes[2:])
    result = json.loads(out.read_text())["workloads"][0]
    assert result["workload"] == "2x5000+7:3"
    assert result["servers"][0]["tokens_per_second"] < 2 * (7 + 3) / 0.2
    assert "PREFIX+INPUT" in run("bench", "race", server, "--workloads", "1x+7:3", status=2).stderr


def test_speculation_changes_no_text(model):
    args = ["complete", model, "abcabcab", "--temperature", 0]
    assert run(*args, "-sc", '{"method": "ngram"}').stdout == run(*args).stdout
    assert run(*args, "--speculative-config.model", model).stdout == run(*args).stdout
    assert "the draft model of --speculative-config" in refusal(*args, "--speculative-config.model", "./nowhere")
    assert "for the draft model" in run("plan", model, "--speculative-config.model", model).stdout
    assert "has no effect" in run(*args, "--speculative-config.method", "eagle").stderr


def test_completions_work_in_bash():
    script = run("completions", "bash").stdout
    ask = "COMP_WORDS=(tokenmill serve --max-model); COMP_CWORD=2; _tokenmill tokenmill --max-model serve"
    answer = subprocess.run(["bash"], input=f"{script}\n{ask}; echo $COMPREPLY", text=True, capture_output=True)
    assert answer.stdout == "--max-model-len\n" and "tokenmill plan ./model" in run("plan", "--help").stdout


def test_mistakes_are_explained(model, server):
    assert "no model is given" in refusal("serve")
    assert "given twice" in refusal("serve", model, "--model", "other")
    assert "neither a folder" in refusal("complete", "./nowhere", "a")
    assert "already in use" in refusal("serve", "./nowhere", "--port", server.port)
    assert "the context is 512" in refusal("bench", "throughput", model)
    assert "runs only" in refusal("complete", model, "a", env={"TOKENMILL_CPU_LEVEL": "quantum"})
    assert "--max-model-len" in run("serve", model, "--max-model-len", "long", status=2).stderr
