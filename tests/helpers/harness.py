"""Runs the built binary, or the one that TOKENMILL_BINARY names."""

import http.client
import json
import os
import re
import resource
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import openai
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from helpers import tiny

ROOT = Path(__file__).resolve().parents[2]
BINARY = os.environ.get("TOKENMILL_BINARY", str(ROOT / "target/release/tokenmill"))


def run(*args, status=0, env=None, stdin=""):
    """Runs a command to its end, and checks its exit status."""
    argv = [BINARY, *map(str, args)]
    env = os.environ | (env or {})
    result = subprocess.run(argv, input=stdin, capture_output=True, text=True, env=env, timeout=180)
    assert result.returncode == status, result.stderr
    assert "panicked" not in result.stderr
    return result


def refusal(*args, **options):
    """The stderr of a command that must fail."""
    # A server binds its port before it loads, and another test worker may have the default one.
    if args[0] == "serve" and "--port" not in args:
        args = [*args, "--port", 0]
    return run(*args, status=1, **options).stderr


def killed_while_writing(size, *args, **options):
    """Runs a command that the kernel kills, with no warning, as a file passes this size."""

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    result = subprocess.run([BINARY, *map(str, args)], preexec_fn=limit_file_size, capture_output=True, **options)
    assert result.returncode == -signal.SIGXFSZ


def cpu_levels():
    """The instruction sets that this CPU runs, best first."""
    levels = run("levels").stdout.split()
    assert "reference" in levels
    return levels


def until(condition):
    """Polls until the condition holds, for a minute at most."""
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Server:
    """`tokenmill serve` on a free port, for the length of a `with` block."""

    def __init__(self, *args, env=None):
        self.argv = [BINARY, "serve", *map(str, args)]
        self.env = os.environ | (env or {})
        if "--port" not in self.argv:
            self.argv += ["--port", "0"]

    def __enter__(self):
        self.file = tempfile.TemporaryFile()
        self.process = subprocess.Popen(self.argv, stderr=self.file, env=self.env)
        deadline = time.monotonic() + 300
        while not (found := re.search(r"serving at https?://[\d.]+:(\d+)/", self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise AssertionError(self.log())
            time.sleep(0.005)
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(30)
        assert "panicked" not in self.log()

    def log(self):
        # The server shares this file's offset, so a seek would make it write over its own lines.
        return os.pread(self.file.fileno(), os.fstat(self.file.fileno()).st_size, 0).decode(errors="replace")

    def memory(self, name):
        return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) << 10

    def peak_bytes(self):
        return self.memory("VmHWM")

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def samples(self):
        families = text_string_to_metric_families(self.send("/metrics").read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        values = [s.value for s in self.samples() if s.name == f"vllm:{name}" and labels.items() <= s.labels.items()]
        assert values, name
        return sum(values)

    def send(self, path, body=None, headers=None):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection.getresponse()

    def post(self, path, **body):
        """The JSON reply to a request that must succeed."""
        reply = self.send(path, body)
        text = reply.read()
        assert reply.status == 200, text
        return json.loads(text)

    def refused(self, path, body, status=400):
        """The error object of a request that must fail."""
        reply = self.send(path, body)
        error = json.load(reply)["error"]
        assert reply.status == error["code"] == status and set(error) == {"message", "type", "param", "code"}
        return error

    def scores(self, tokens, **fields):
        """Prompt logprobs: the logprob of each token but the first."""
        reply = self.post("/v1/completions", prompt=tokens, max_tokens=0, echo=True, logprobs=0, **fields)
        return reply["choices"][0]["logprobs"]["token_logprobs"][1:]


def served_scores(folder, *flags, env=None):
    """Starts a server, and returns its prompt logprobs for `tiny.TOKENS`."""
    with Server(folder, *flags, env=env) as server:
        return server.scores(tiny.TOKENS)


RECIPES = [
    *["int8_rowwise", "int8_rowwise_weight_only", "smoothquant_int8", "float8_rowwise"],
    *["int4_weight_only", "awq_int4_weight_only", "gptq_int4", "nvfp4"],
]


def evaluate(*args, **options):
    return json.loads(run("eval", *args, "--json", "--log-samples", **options).stdout)


def plan(*args):
    result = subprocess.run([BINARY, "plan", "--json", *map(str, args)], capture_output=True, text=True)
    report = json.loads(result.stdout or "{}")
    assert "ranks" in report and result.returncode == (not report["fits"]), result.stderr
    return report
