"""Runs the real vllm-router in front of replicas."""

import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from helpers.harness import Server, until

ROUTER = Path(sys.executable).with_name("vllm-router")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def routed(model, policy, flags=(), router_flags=(), count=2):
    with ExitStack() as stack:
        replicas = [stack.enter_context(Server(model, "--served-model-name", "tiny", *flags)) for _ in range(count)]
        endpoint = Server()
        endpoint.port = free_port()
        args = ["--worker-urls", *(replica.url for replica in replicas), "--policy", policy, "--port", endpoint.port]
        args += ["--prometheus-port", free_port(), "--worker-startup-check-interval", 1, "--log-level", "error"]
        router = stack.enter_context(subprocess.Popen([ROUTER, *map(str, args), *router_flags]))
        stack.callback(router.kill)

        def is_up():
            with suppress(OSError):
                return endpoint.send("/v1/models").status == 200

        until(is_up)
        yield endpoint, replicas
