from dataclasses import dataclass


@dataclass
class PoolingParams:
    """For `embed`, `classify`, `score` and `encode`. What is None takes the model's default."""

    # Truncates a Matryoshka embedding to this many dimensions, before it is normalized.
    dimensions: int | None = None
    # Whether an embedding is normalized, or scores become probabilities.
    use_activation: bool | None = None
    # The older name of `use_activation`.
    normalize: bool | None = None
    # -1 truncates a long prompt to the model's context.
    truncate_prompt_tokens: int | None = None
    # For `encode`: embed, classify, token_embed or token_classify.
    task: str | None = None
