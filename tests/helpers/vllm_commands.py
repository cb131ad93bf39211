"""Command lines that vLLM's users have published."""

GEMMA_FLAGS = "--gpu-memory-utilization 1.0 --enforce-eager --disable-log-request -tp 2 --port 0".split()
