"""`tokenmill serve`, for command lines that begin with `python -m vllm.entrypoints.openai.api_server`."""

import sys

from ...__main__ import main

if __name__ == "__main__":
    sys.argv.insert(1, "serve")
    sys.exit(main())
