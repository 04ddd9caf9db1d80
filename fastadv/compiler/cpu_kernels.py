"""Builds the C++ kernels of an Inductor module as a few libraries, and removes the module's imports of Inductor."""

import ast
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch._inductor.codecache import CppCodeCache
from torch._inductor.select_algorithm import extern_kernels

from fastadv.compiler.artifact import KERNEL_LOADER_NAME

_MIN_KERNELS_PER_LIBRARY = 24
"""Libraries are built in parallel, but each one instantiates torch's templates again."""
_INCLUDE = re.compile(r"^\s*#include .*$", re.MULTILINE)
# An exception must not unwind through ctypes, so the entry point returns its message.
_KERNEL_TEMPLATE = """
namespace {name}_scope {{
{definition}
}}
extern "C" const char* {name}(void** pointers) {{
    try {{
        {name}_scope::kernel({arguments});
        return nullptr;
    }} catch (const std::exception& error) {{
        static thread_local std::string message;
        message = error.what();
        return message.c_str();
    }}
}}
"""


class _LibraryCache(CppCodeCache):
    @classmethod
    def _get_uncompiled_header(cls, device: str) -> str:
        """The header to precompile, which would otherwise take most of the time of each small library."""
        return "torch/csrc/inductor/cpp_prefix.h"


class _ModuleRewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self.kernel_sources: list[str] = []

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) != "async_compile.cpp_pybinding":
            return self.generic_visit(node)
        pointer_types, source = map(ast.literal_eval, node.args)
        name = f"kernel_{len(self.kernel_sources)}"
        arguments = ", ".join(f"static_cast<{type_}>(pointers[{index}])" for index, type_ in enumerate(pointer_types))
        definition = source.replace('extern "C"', "static")
        self.kernel_sources.append(_KERNEL_TEMPLATE.format(name=name, definition=definition, arguments=arguments))
        return ast.parse(f"{KERNEL_LOADER_NAME}({name!r}, {len(pointer_types)})", mode="eval").body

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        is_extern_kernel = isinstance(node.value, ast.Name) and node.value.id == "extern_kernels"
        if is_extern_kernel and getattr(extern_kernels, node.attr) is getattr(torch, node.attr, None):
            return ast.Attribute(ast.Name("torch"), node.attr)
        return self.generic_visit(node)


def _remove_unused_imports(module: ast.Module) -> None:
    compiler_statements = {"async_compile = AsyncCompile()", "async_compile.wait(globals())", "del async_compile"}
    statements = [statement for statement in module.body if ast.unparse(statement) not in compiler_statements]
    used_names = {node.id for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Name)}
    module.body = [
        statement
        for statement in statements
        if not isinstance(statement, ast.ImportFrom)
        or any((alias.asname or alias.name) in used_names for alias in statement.names)
    ]


def _build_library(kernel_sources: Sequence[str]) -> bytes:
    source = "".join(kernel_sources)
    includes = dict.fromkeys(line.strip() for line in _INCLUDE.findall(source))
    library = _LibraryCache.load("\n".join([*includes, _INCLUDE.sub("", source)]), device_type="cpu")
    return Path(library._name).read_bytes()


def extract_cpu_kernels(source: str) -> tuple[str, list[bytes]]:
    """Return the module's new source, and the libraries that it loads its kernels from."""
    rewriter = _ModuleRewriter()
    module = rewriter.visit(ast.parse(source))
    _remove_unused_imports(module)
    kernels = rewriter.kernel_sources
    library_count = min(torch.get_num_threads(), -(-len(kernels) // _MIN_KERNELS_PER_LIBRARY))
    with ThreadPoolExecutor() as executor:
        libraries = executor.map(_build_library, [kernels[index::library_count] for index in range(library_count)])
        return ast.unparse(module), list(libraries)
