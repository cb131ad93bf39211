"""The native engine, and the adapters that requests have brought to it. `LLM` and `AsyncLLM` share this."""

import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from . import _native
from ._flags import to_flags
from .lora.request import LoRARequest

# How many adapters stay loaded between calls. The others are read from their paths again.
MAX_CPU_LORAS = 16


@dataclass
class _Adapter:
    lora_int_id: int
    is_loaded: bool = False
    # The calls that are about to name it.
    num_users: int = 0
    # Held while it loads.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Engine:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        given = {key: value for key, value in settings.items() if value is not None}
        self._max_cpu_loras = int(given.pop("max_cpu_loras", MAX_CPU_LORAS))
        self._native = _native.LLMEngine(to_flags({"scheduling_policy": "priority"} | given))
        self.info = self._native.model_info()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        # By their names in the engine, the least recently used first.
        self._adapters: dict[str, _Adapter] = {}

    @property
    def native(self) -> _native.LLMEngine:
        if os.getpid() != self._pid:
            raise RuntimeError("an LLM's threads do not survive a fork; make the LLM in the process that uses it")
        return self._native

    def pooling_task(self, task: str | None) -> str:
        """By default the model's own. The engine explains if it has none."""
        return task or self.info["pooling_task"] or "embed"

    def new_lora_rank(self, loras: Sequence[LoRARequest | None]) -> int:
        """The highest rank among those that are not loaded yet, or 0."""
        new = [lora for lora in _distinct(loras) if lora.load_inplace or _name(lora) not in self._adapters]
        return max((self.native.lora_rank(_name(lora), os.fspath(lora.lora_path)) for lora in new), default=0)

    @contextmanager
    def loaded(self, loras: Sequence[LoRARequest | None]) -> Iterator[list[str | None]]:
        """Gives the adapters' names, which last for the block. A request that is submitted in it needs them no more."""
        native = self.native
        adapters = {lora: self._acquire(lora) for lora in _distinct(loras)}
        try:
            for lora, adapter in adapters.items():
                with adapter.lock:
                    if lora.load_inplace or not adapter.is_loaded:
                        native.load_lora(_name(lora), os.fspath(lora.lora_path))
                        adapter.is_loaded = True
            yield [_name(lora) if lora else None for lora in loras]
        finally:
            with self._lock:
                for adapter in adapters.values():
                    adapter.num_users -= 1
                self._evict()

    def lora_ids(self) -> set[int]:
        with self._lock:
            return {adapter.lora_int_id for adapter in self._adapters.values() if adapter.is_loaded}

    def remove_lora(self, lora_int_id: int) -> bool:
        """Returns whether it was loaded."""
        with self._lock:
            loaded = [each for each in self._adapters.values() if each.lora_int_id == lora_int_id and each.is_loaded]
            for adapter in loaded:
                adapter.is_loaded = False
            self._evict()
        return bool(loaded)

    def _acquire(self, lora: LoRARequest) -> _Adapter:
        with self._lock:
            adapter = self._adapters.pop(_name(lora), None) or _Adapter(lora.lora_int_id)
            self._adapters[_name(lora)] = adapter
            adapter.num_users += 1
            return adapter

    def _evict(self) -> None:
        num_loaded = sum(adapter.is_loaded for adapter in self._adapters.values())
        for name, adapter in list(self._adapters.items()):
            if adapter.num_users == 0 and (not adapter.is_loaded or num_loaded > self._max_cpu_loras):
                num_loaded -= adapter.is_loaded
                del self._adapters[name]
                self._native.unload_lora(name)


def _distinct(loras: Sequence[LoRARequest | None]) -> list[LoRARequest]:
    return [lora for lora in dict.fromkeys(loras) if lora]


def _name(lora: LoRARequest) -> str:
    return f"{lora.lora_int_id}:{os.fspath(lora.lora_path)}"
