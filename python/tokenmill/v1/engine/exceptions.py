"""How a request of `AsyncLLM` fails once it has been accepted."""


class EngineGenerateError(RuntimeError):
    """This request cannot go on. Others are not affected."""


class EngineDeadError(RuntimeError):
    """The engine has stopped, or has been shut down."""
