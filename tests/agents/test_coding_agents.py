"""Codex and Claude Code, set up as docs/agents.md says, read a file, edit it and run a command."""

import pytest

from helpers import playbook
from helpers.agents import answered, documented, empty_folder, run_client
from helpers.harness import Server
from helpers.playbook import call

TASK = "Mend the sum, please"
DONE = "The sum is right now."
BROKEN = "echo answer=$((40 - 2))\n"
CHECK = "sh sum.sh | tee result.txt"
PATCH = f"*** Begin Patch\n*** Update File: sum.sh\n@@\n-{BROKEN}+{BROKEN.replace('-', '+')}*** End Patch\n"


class Codex:
    """With a model that it does not know, it has only functions and namespaces."""

    name = "local"
    route = "/v1/responses"
    edit = call("exec_command", cmd=f"apply_patch <<'EOF'\n{PATCH}EOF")

    def steps(self, project):
        return {
            TASK: "<think>First the goal.</think>" + call("goals__get_goal"),
            '"goal":null': "I will read it." + call("exec_command", cmd="cat sum.sh"),
            "40 - 2": self.edit,
            "Updated the following files": call("exec_command", cmd=CHECK),
            "answer=42": DONE,
        }

    def home(self, server):
        return {".codex/config.toml": documented("toml", "model_providers", server)}

    def script(self, server):
        # It would wait five seconds to send its analytics.
        flags = "--config analytics.enabled=false --skip-git-repo-check --sandbox workspace-write"
        return f"codex exec --model {self.name} {flags} '{TASK}'"


class CodexWithAllTools(Codex):
    """With one of OpenAI's names, it also has a custom tool and a search for deferred tools."""

    name = "gpt-5.5"
    edit = call("apply_patch", input=PATCH)

    def steps(self, project):
        steps = super().steps(project)
        return steps | {TASK: call("tool_search", query="get_goal"), "goals__get_goal": steps[TASK]}


class ClaudeCode:
    name = "local"
    route = "/v1/messages"

    def steps(self, project):
        path = str(project / "sum.sh")
        return {
            TASK: "<think>First a tool.</think>" + call("ToolSearch", query="select:NotebookEdit"),
            "NotebookEdit can now": "I will read it." + call("Read", file_path=path),
            "40 - 2": call("Edit", file_path=path, old_string="40 -", new_string="40 +"),
            "has been updated": call("Bash", command=CHECK),
            "answer=42": DONE,
        }

    def home(self, server):
        return {}

    def script(self, server):
        start = documented("sh", "ANTHROPIC_BASE_URL", server).rstrip()
        return f"{start} --allowedTools Bash Edit --print '{TASK}'"


def finish_task(agent, server, folder):
    """Returns the prompt tokens that the whole run computed, as a share of one request's."""

    def counts():
        names = ["prompt_tokens_total", "prompt_tokens_cached_total"]
        return [*map(server.metric, names), [path for path, _ in answered(server)].count(agent.route)]

    project = empty_folder(folder / "project", {"sum.sh": BROKEN})
    home = empty_folder(folder / "home", agent.home(server))
    before = counts()
    assert run_client(agent.script(server), home, project).strip() == DONE
    assert (project / "result.txt").read_text() == "answer=42\n"
    prompt_tokens, cached_tokens, requests = (after - earlier for after, earlier in zip(counts(), before))
    assert {status for _, status in answered(server)} == {200}
    assert requests == len(agent.steps(project))
    return (prompt_tokens - cached_tokens) / (prompt_tokens / requests)


@pytest.mark.parametrize("agent", [Codex(), CodexWithAllTools(), ClaudeCode()], ids=lambda agent: type(agent).__name__)
def test_an_agent_finishes_a_task_and_its_next_runs_are_cached(agent, tmp_path):
    model = playbook.write(tmp_path / "model", agent.steps(tmp_path / "project"))
    flags = ["--served-model-name", agent.name, "--kv-cache-dir", tmp_path / "prefixes"]
    with Server(model, *flags) as server:
        assert finish_task(agent, server, tmp_path) > 0.9
        assert finish_task(agent, server, tmp_path) < 0.1
    with Server(model, *flags) as restarted:
        assert finish_task(agent, restarted, tmp_path) < 0.1
