from dataclasses import dataclass


@dataclass(frozen=True)
class LoRARequest:
    """An adapter, which is known by its path: a PEFT folder or a Hub name."""

    lora_name: str
    lora_int_id: int
    lora_path: str
