"""Downloads, from a stand-in for the Hub."""

from helpers.harness import killed_while_writing, refusal, run
from helpers.stand_in_hub import COMMIT

COMPLETE = ["complete", "org/tiny", "Once", "--temperature", 0, "--max-tokens", 8]


def test_a_download_fills_the_standard_cache_and_is_not_repeated(hub, model, tmp_path):
    expected = run(*COMPLETE[:1], model, *COMPLETE[2:]).stdout
    assert "HF_HUB_OFFLINE" in refusal(*COMPLETE, env=hub.env | {"HF_HUB_OFFLINE": "1"})
    assert run(*COMPLETE, env=hub.env).stdout == expected
    repo = tmp_path / "hub/models--org--tiny"
    assert (repo / "refs/main").read_text() == COMMIT
    assert (repo / "snapshots" / COMMIT / "model.safetensors").resolve().parent == repo.resolve() / "blobs"
    hub.allowance = 0
    assert run(*COMPLETE, env=hub.env).stdout == expected
    assert run(*COMPLETE, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected
    hub.token = "changed"
    assert "using the cached copy" in run(*COMPLETE, env=hub.env).stderr


def test_an_interrupted_download_resumes(hub):
    hub.allowance = hub.size * 3 // 4
    assert "cannot get org/tiny" in refusal(*COMPLETE, env=hub.env)
    hub.allowance = hub.size * 11 // 10
    run(*COMPLETE, env=hub.env)


def test_a_process_that_is_killed_half_way_loses_nothing(hub, model, tmp_path):
    half = len(hub.files["model.safetensors"]) // 2
    killed_while_writing(half, *COMPLETE, env=hub.env, cwd=tmp_path)
    hub.sent = 0
    assert run(*COMPLETE, env=hub.env).stdout == run(*COMPLETE[:1], model, *COMPLETE[2:]).stdout
    assert half <= hub.sent < 1.2 * half and not list(tmp_path.rglob("*.incomplete"))


def test_a_failed_update_leaves_the_old_copy_in_use(hub):
    expected = run(*COMPLETE, env=hub.env).stdout
    hub.commit = "1" * 40
    hub.damaged = True
    hub.files["model.safetensors"] = hub.files["model.safetensors"] + b" "
    refusal(*COMPLETE, env=hub.env)
    assert run(*COMPLETE, env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout == expected


def test_a_damaged_download_is_discarded(hub):
    hub.damaged = True
    assert "arrived damaged" in refusal(*COMPLETE, env=hub.env)
    hub.damaged = False
    run(*COMPLETE, env=hub.env)


def test_a_plan_and_a_refusal_read_only_headers(hub):
    assert "It fits" in run("plan", "org/tiny", env=hub.env).stdout
    assert "does not fit" in refusal(*COMPLETE, "--memory-limit", "1MiB", env=hub.env)
    assert hub.sent < hub.size / 20


def test_tokens_and_revisions(hub):
    hub.token = "secret"
    assert "HF_TOKEN" in refusal(*COMPLETE, env=hub.env)
    env = hub.env | {"HF_TOKEN": "secret"}
    assert "at revision v9" in refusal(*COMPLETE, "--revision", "v9", env=env)
    assert "secret" not in run(*COMPLETE, "--revision", "refs/pr/1", env=env).stderr
