"""The Hub client does as huggingface_hub does: with retries, tokens, proxies and partly cached models."""

import base64
import json
import shutil
import time

import pytest

from helpers import stand_in_hub
from helpers.harness import refusal, run
from helpers.stand_in_hub import COMMIT

COMPLETE = ["complete", "org/tiny", "Once", "--temperature", 0, "--max-tokens", 8]
PLAN = ["plan", "org/tiny"]
OFFLINE = {"HF_HUB_OFFLINE": "1"}


@pytest.fixture
def other(model, tmp_path):
    with stand_in_hub.serving(model, tmp_path) as running:
        yield running


@pytest.fixture
def repo(tmp_path):
    return tmp_path / "hub/models--org--tiny"


def tokens(server):
    seen = {request.headers["Authorization"] for request in server.requests}
    server.requests.clear()
    return seen


def test_a_busy_hub_is_asked_again_when_it_says(hub):
    replies = [(429, {"RateLimit": '"api";r=0;t=1', "Retry_After": 0})]
    times = []

    def before(request):
        times.append(time.monotonic())
        if replies:
            status, headers = replies.pop()
            return request.reply(status, **headers)

    hub.before = before
    assert "trying again in 2 s" in run(*PLAN, env=hub.env).stderr and times[1] - times[0] > 1
    replies.append((503, {}))
    assert "trying again in 1 s" in run(*PLAN, env=hub.env).stderr
    replies.append((429, {"Retry_After": 86400}))
    assert "busy for 86400 s" in refusal(*COMPLETE, env=hub.env)


def test_a_token_stays_with_the_hub(hub, other):
    hub.before = lambda request: (
        request.reply(302, Location=other.url + request.path) if "/storage/" in request.path else None
    )
    run(*COMPLETE, env=hub.env | {"HF_TOKEN": "hf_a\r\n"})
    assert tokens(hub) == {"Bearer hf_a"} and tokens(other) == {None}


def test_which_token_is_sent(hub, tmp_path):
    def sent(*flags, **env):
        run(*PLAN, *flags, env=hub.env | env)
        [token] = tokens(hub)
        return token

    (tmp_path / "token").write_text("hf_saved\n", "utf-8-sig")
    assert sent(HF_TOKEN=" ") == sent(HF_TOKEN_PATH="${HF_HOME}/token") == "Bearer hf_saved"
    assert sent(HF_TOKEN="hf_a", HF_HUB_DISABLE_IMPLICIT_TOKEN="1") is None
    assert sent("--hf-token", HF_HUB_DISABLE_IMPLICIT_TOKEN="1") == "Bearer hf_saved"
    assert sent("--hf-token", "hf_b\n", HF_TOKEN="hf_a") == "Bearer hf_b"
    assert sent(HF_ENDPOINT=hub.url.replace("//", "//me:a%40b@")) == f"Basic {base64.b64encode(b'me:a@b').decode()}"


def test_proxies(hub, other):
    def forward(request):
        request.path = request.path.removeprefix(hub.url)

    def is_used(**env):
        run(*PLAN, env=hub.env | env)
        direct = tokens(hub)
        proxied = tokens(other)
        assert not (direct and proxied)
        return bool(proxied)

    other.before = forward
    assert is_used(HTTP_PROXY=other.url) and is_used(
        all_proxy=other.url.removeprefix("http://"), NO_PROXY="127.0.0.1:1"
    )
    assert not is_used(HTTPS_PROXY=other.url) and not is_used(HTTP_PROXY=other.url, http_proxy="")
    assert not is_used(ALL_PROXY=other.url, no_proxy=f"a.test, 127.0.0.1:{hub.server_port}")
    assert "ALL_PROXY" in refusal(*PLAN, env=hub.env | {"ALL_PROXY": "ftp://127.0.0.1"}) and not hub.requests


@pytest.mark.parametrize("damage", [bytes.swapcase, lambda body: body + b" "])
def test_a_small_file_is_checked_too(hub, repo, damage):
    body = damage(hub.files["config.json"])
    hub.before = lambda request: request.reply(200, body) if request.path == "/storage/config.json" else None
    assert "arrived damaged" in refusal(*PLAN, env=hub.env) and not any((repo / "blobs").iterdir())


def test_a_renamed_repository_keeps_its_hashes(hub):
    def before(request):
        if "/org/old/" in request.path:
            return request.reply(307, Location=request.path.replace("/org/old/", "/org/tiny/"))
        if request.command == "HEAD" and request.path.startswith("/storage/"):
            return request.reply(200, ETag="0" * 64)

    hub.before = before
    run("complete", "org/old", *COMPLETE[2:], env=hub.env)


def test_a_cached_copy_serves_other_commands_than_the_one_that_fetched_it(hub, repo, tmp_path):
    extra = {"generation_config.json": b'{"repetition_penalty": 5.0}', "chat_template.jinja": b"{{ messages }}"}
    hub.files |= extra
    (tmp_path / "a.csv").write_text("sentence,option1,option2,answer\nAnn met Bob and _ left.,Ann,Bob,1\n")
    run("eval", "org/tiny", "--data", f"winogrande={tmp_path / 'a.csv'}", env=hub.env)
    assert all((repo / "snapshots" / COMMIT / name).exists() for name in extra)
    offline = run(*COMPLETE, env=hub.env | OFFLINE)
    assert offline.stdout == run(*COMPLETE, env=hub.env).stdout and "warning" not in offline.stderr


def test_a_file_that_was_never_fetched_is_not_taken_to_be_absent(hub, repo):
    hub.files["generation_config.json"] = b"{}"
    run(*PLAN, env=hub.env)
    assert "lacks model.safetensors" in refusal(*COMPLETE, env=hub.env | OFFLINE)
    run(*COMPLETE, env=hub.env)
    assert (repo / ".no_exist" / COMMIT / "quantize_config.json").is_file()
    (repo / "snapshots" / COMMIT / "generation_config.json").unlink()
    assert "lacks generation_config.json" in refusal(*COMPLETE, env=hub.env | OFFLINE)

    # As huggingface_hub lists a commit, and then as its older releases do not.
    shutil.rmtree(repo / "listings")
    (tree := repo / "trees" / f"{COMMIT}.json").parent.mkdir()
    tree.write_text(json.dumps({"format_version": 1, "files": dict.fromkeys(hub.files, {"size": 1, "blob_id": ""})}))
    assert "lacks generation_config.json" in refusal(*COMPLETE, env=hub.env | OFFLINE)
    tree.unlink()
    assert "has no generation_config.json" in run(*COMPLETE, env=hub.env | OFFLINE).stderr


def test_a_revision_moves_only_to_a_whole_copy(hub, repo):
    run(*COMPLETE, env=hub.env)
    hub.commit = "1" * 40
    run(*PLAN, env=hub.env)
    run(*COMPLETE, "--load-format", "dummy", env=hub.env)
    hub.files["processor_config.json"] = hub.files["1_Pooling/config.json"] = b"{}"
    hub.before = lambda request: request.reply(400) if request.path.endswith("processor_config.json") else None
    assert "not complete" in run(*COMPLETE, env=hub.env).stderr and (repo / "refs/main").read_text() == COMMIT
    hub.before = lambda request: None
    run(*COMPLETE, env=hub.env)
    assert (repo / "refs/main").read_text() == hub.commit
    assert (repo / "snapshots" / hub.commit / "1_Pooling/config.json").exists()


def test_a_tokenizer_follows_its_revision(hub, model, repo):
    for hub.commit in [COMMIT, "1" * 40]:
        run("complete", model, "Once", "--max-tokens", 1, "--tokenizer", "org/tiny", env=hub.env)
        assert (repo / "refs/main").read_text() == hub.commit
