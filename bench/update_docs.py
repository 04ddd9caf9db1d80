"""Fills the tables in the docs from the result files: `python -m bench.update_docs`.

A page marks a table as `<!-- results: NAME ARGUMENT... -->`, followed by `<!-- end -->`.
"""

import re
from collections.abc import Callable
from pathlib import Path

from bench.tables import accuracy, timings

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
_BLOCK_PATTERN = re.compile(r"(<!-- results: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)
TABLES: dict[str, Callable[..., str]] = {
    "steps": timings.format_step_table,
    "table_4": timings.format_epoch_table,
    "commands": timings.format_command_table,
    "times": timings.format_comparison_table,
    "own_loop": timings.format_own_loop_table,
    "optimizations": timings.format_optimization_table,
    "dataset_scaling": timings.format_scaling_table,
    "reference": accuracy.format_reference_table,
    "whole_test_set": accuracy.format_whole_test_set_table,
    "masked_models": accuracy.format_masked_model_table,
    "methods": accuracy.format_method_table,
    "auto": accuracy.format_auto_table,
    "auto_ablation": accuracy.format_ablation_table,
    "pytorch_baseline": accuracy.format_baseline_table,
    "reproduction": accuracy.format_reproduction_table,
}


def fill_tables(page: str) -> str:
    def fill_block(block: re.Match[str]) -> str:
        name, *arguments = block[2].split()
        return block[1] + TABLES[name](*arguments) + block[3]

    return _BLOCK_PATTERN.sub(fill_block, page)


if __name__ == "__main__":
    for path in DOCS_DIRECTORY.glob("*.md"):
        path.write_text(fill_tables(path.read_text()))
