"""The fallback policy: which optimizations to disable when the requested ones fail."""

import functools
from collections.abc import Callable
from dataclasses import replace

from fastadv.compiler.execution_config import EAGER_FP32, ExecutionConfig, Rewrite


def _describe_rewrite(rewrite: Rewrite) -> str:
    return f"the {str(rewrite.name).lower()} rewrite"


def select_execution_config(
    requested: ExecutionConfig,
    find_error: Callable[[ExecutionConfig], str | None],
    on_fallback: Callable[[str], None],
    *,
    baseline: ExecutionConfig = EAGER_FP32,
) -> ExecutionConfig:
    """Return `requested` without each optimization for which `find_error` returns a message.

    `baseline` is assumed to work. `on_fallback` receives one message for each optimization that is disabled.
    """
    find_error = functools.cache(find_error)
    if requested == baseline or find_error(requested) is None:
        return requested
    selected = baseline

    def try_candidate(candidate: ExecutionConfig, description: str) -> None:
        nonlocal selected
        if candidate != selected and (error := find_error(candidate)):
            on_fallback(f"Running without {description}, which is slower: {error}.")
        else:
            selected = candidate

    try_candidate(replace(selected, dtype=requested.dtype), "half precision")
    # Tracing comes before the rewrites, since some of those apply only to a traced program.
    try_candidate(replace(selected, trace=requested.trace), "tracing, compiling and CUDA graphs")
    all_rewrites = replace(selected, rewrites=requested.rewrites)
    if all_rewrites == selected or find_error(all_rewrites) is None:
        selected = all_rewrites
    else:
        for rewrite in requested.rewrites:
            try_candidate(replace(selected, rewrites=selected.rewrites | rewrite), _describe_rewrite(rewrite))
    if selected.trace:
        try_candidate(replace(selected, compile=requested.compile), "compiling")
        try_candidate(replace(selected, cuda_graph=requested.cuda_graph), "CUDA graphs")
    return selected
