from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """An adapter, which is known by its id and its path together. The path is a PEFT folder, a GGUF file or a
    Hub name."""

    lora_name: str
    lora_int_id: int
    lora_path: str
    base_model_name: str | None = None
    # Whether its files are read again, even if it is loaded.
    load_inplace: bool = False
