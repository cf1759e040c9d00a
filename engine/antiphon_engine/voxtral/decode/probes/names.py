"""Finds every name that the decode path takes from vLLM and the installed one lacks.

Importing a module stops at its first missing name, so the imports are read from the source.
"""

import ast
import importlib
from collections.abc import Iterator
from pathlib import Path

_DECODE_PATH = Path(__file__).parents[1]
# What the decode path reaches through an object, where no import shows it.
_ATTRIBUTES = (
    ("vllm.v1.core.kv_cache_utils", "_pool_bytes_per_block"),
    ("vllm.v1.core.kv_cache_utils", "get_kv_cache_groups"),
    ("vllm.v1.engine.core", "EngineCore.collective_rpc"),
    ("vllm.v1.executor", "UniProcExecutor.determine_available_memory"),
    ("vllm.v1.executor", "UniProcExecutor.get_kv_cache_specs"),
    ("vllm.v1.kv_cache_interface", "KVCacheConfig.kv_cache_groups"),
    ("vllm.v1.kv_cache_interface", "KVCacheConfig.num_blocks"),
    ("vllm.v1.kv_cache_interface", "KVCacheGroupSpec.kv_cache_spec"),
    ("vllm.v1.kv_cache_interface", "SlidingWindowSpec.block_size"),
    ("vllm.v1.kv_cache_interface", "SlidingWindowSpec.sliding_window"),
    ("vllm.v1.worker.gpu.model_runner", "GPUModelRunner.get_model"),
    ("vllm.v1.worker.utils", "AttentionGroup.build_metadata"),
    ("vllm.v1.worker.utils", "AttentionGroup.layer_names"),
)


def missing_names() -> list[str]:
    """Dotted names, each cut at its first missing part."""
    missing = (_missing_part(module, name) for module, name in {*_imports(), *_ATTRIBUTES})
    return sorted({name for name in missing if name})


def _imports() -> Iterator[tuple[str, str]]:
    for path in _DECODE_PATH.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == "vllm":
                yield from ((str(node.module), alias.name) for alias in node.names)


def _missing_part(module: str, name: str) -> str | None:
    first, _, attribute = name.partition(".")
    try:
        # As `from module import first` does, which also finds a submodule.
        owner = getattr(importlib.__import__(module, fromlist=[first]), first)
    except Exception as error:
        is_absent = isinstance(error, AttributeError) and error.name == first
        return f"{module}.{first}" if is_absent else f"{module} ({error!r:.200})"
    fields = getattr(owner, "__dataclass_fields__", ())
    is_there = not attribute or attribute in fields or hasattr(owner, attribute)
    return None if is_there else f"{module}.{name}"
