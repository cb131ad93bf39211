#!/usr/bin/env python3
"""Times a long prompt's first token: computed, and then restored from --kv-cache-dir after a restart.

Usage: scripts/time-restore.py MODEL [FLAG...]. TOKENMILL_BINARY names another binary than the release build.
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

BINARY = os.environ.get("TOKENMILL_BINARY", str(Path(__file__).resolve().parents[1] / "target/release/tokenmill"))
PROMPT = random.Random(0).choices(range(10, 250), k=8001)


def serve_once(folder: str) -> tuple[float, dict[str, Any]]:
    """Starts a server, sends it the prompt and stops it. Gives the request's seconds and its reply."""
    argv = [BINARY, "serve", *sys.argv[1:], "--port", "0", "--kv-cache-dir", folder]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"serving at (\S+)", log)):
                if not server.stderr or not (line := server.stderr.readline()):
                    sys.exit(log)
                log += line
            body = json.dumps({"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 5}).encode()
            request = urllib.request.Request(f"{found[1]}/completions", body, {"Content-Type": "application/json"})
            began = time.monotonic()
            reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
            return time.monotonic() - began, reply
        finally:
            server.terminate()
            server.communicate()


def drop_from_page_cache(folder: str) -> None:
    for path in Path(folder).rglob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        compute_seconds, computed = serve_once(folder)
        print(f"computed {len(PROMPT)} tokens in {compute_seconds:.3f} s")
        for source in ["the page cache", "the disk"]:
            if source == "the disk":
                drop_from_page_cache(folder)
            seconds, reply = serve_once(folder)
            count = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            bits = "the same" if reply["choices"] == computed["choices"] else "other"
            ratio = seconds / compute_seconds
            print(f"restored {count} from {source} in {seconds:.3f} s: {ratio:.3f} of that, with {bits} logprobs")


if __name__ == "__main__":
    main()
