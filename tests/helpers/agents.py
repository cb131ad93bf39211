"""Runs the clients that tests/agents/package.json lists, with an empty home and a clean environment."""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

from helpers.harness import ROOT

FOLDER = ROOT / "tests/agents"
# Prompts hold the date, so the clients run where it is noon.
TIME_ZONE = f"Etc/GMT{time.gmtime().tm_hour - 12:+d}"


def documented(language, mark, server):
    """The code block of docs/agents.md that holds `mark`, for this server's port."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs/agents.md").read_text(), re.S | re.M)
    [block] = [block for block in blocks if mark in block]
    return block.replace("localhost:8000", f"localhost:{server.port}")


def empty_folder(path, files):
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    for name, text in files.items():
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_text(text)
    return path


def run_client(script, home, cwd):
    """Runs a shell script to its end, and returns its stdout."""
    folders = [FOLDER / "node_modules/.bin", Path(shutil.which("node")).parent, os.defpath]
    env = {"HOME": str(home), "PATH": os.pathsep.join(map(str, folders)), "TZ": TIME_ZONE}
    result = subprocess.run(
        ["sh", "-ec", script], cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def answered(server):
    """The path and the status of each request in the access log."""
    return [(path, int(status)) for path, status in re.findall(r'path="(.*?)" status=(\d+)', server.log())]
