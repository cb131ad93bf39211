from dataclasses import dataclass


@dataclass
class PoolingParams:
    """For `LLM.embed`, `LLM.classify` and `LLM.score`. What is None takes the model's default."""

    # Keeps only the first of an embedding's numbers, before it is normalized.
    dimensions: int | None = None
    # Whether an embedding is normalized, or scores become probabilities.
    use_activation: bool | None = None
    # The older name of that.
    normalize: bool | None = None
    # -1 cuts a long prompt to the model's context.
    truncate_prompt_tokens: int | None = None
