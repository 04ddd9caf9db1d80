"""Derives a command's flags and help from the dataclasses that declare its options."""

import inspect
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

import docstring_parser
from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

from fastadv.config_parsing import coerce_options, find_nullable_fields, format_flag, get_field_types, is_sequence_type
from fastadv.errors import InputError, find_close_match


@dataclass(frozen=True)
class OutputOptions:
    json: bool = False
    """Print the result as one JSON document. Progress goes to standard error."""


def _collect_help_texts(classes: Sequence[type]) -> dict[str, str]:
    """Map each field of `classes` to its docstring, followed by its default."""
    texts = {
        entry.arg_name: entry.description or ""
        for cls in classes
        for ancestor in reversed(cls.__mro__[:-1])
        for entry in docstring_parser.parse_from_object(ancestor).params
    }
    for field in (field for cls in classes for field in fields(cls)):
        if isinstance(field.default, str | int | float) and not isinstance(field.default, bool):
            default = f"{field.default:.4g}" if isinstance(field.default, float) else field.default
            texts[field.name] = f"{texts.get(field.name, '')} [default: {default}]"
    return texts


def _is_repeatable(field_type: Any) -> bool:
    """A list may be given with commas, or by repeating its flag. A tuple of numbers is one value, such as a size."""
    return is_sequence_type(field_type) and field_type not in (tuple[int, ...], tuple[float, ...])


def _select_cli_type(field_type: Any) -> Any:
    """Fractions, lists and unions stay strings here; `coerce_options` parses them, as it does for the library."""
    if _is_repeatable(field_type):
        return list[str]
    if field_type in (bool, int) or typing.get_origin(field_type) is Literal:
        return field_type
    return str


def _describe_unknown_flag(error: UnknownOptionError) -> str:
    flag = (error.token.keyword or error.token.value).partition("=")[0]
    names = [name.lstrip("-") for argument in error.argument_collection for name in argument.names if name[:2] == "--"]
    match = find_close_match(flag.lstrip("-"), names)
    hint = f" Did you mean {format_flag(match)}?" if match else ""
    return f"Unknown option: {flag}.{hint}"


def _make_parameter(name: str, field_type: Any, help_text: str | None) -> inspect.Parameter:
    cli_type = _select_cli_type(field_type)
    metadata = Parameter(
        help=help_text,
        negative=None if field_type is bool and name != "json" else (),
        show_default=False,
        metavar="NUMBER" if field_type is float else None,
    )
    annotation = Annotated[cli_type, metadata]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def parse_flags(
    command: str, summary: str, tokens: Sequence[str], *classes: type, positional: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Return only the flags present in `tokens`, so that presets and config files can supply the others."""
    help_texts = _collect_help_texts(classes)
    field_types = get_field_types(*classes) | dict.fromkeys(find_nullable_fields(*classes), str)
    parameters = [
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY, default=None, annotation=field_type)
        for name, field_type in (positional or {}).items()
    ]
    parameters += [_make_parameter(name, field_type, help_texts.get(name)) for name, field_type in field_types.items()]

    def receive_flags() -> None: ...

    receive_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    receive_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app = App(name=f"fastadv {command}", help=summary, help_format="plaintext", version_flags=())
    app.default(receive_flags)
    try:
        action, bound_arguments, _ = app.parse_args(list(tokens), print_error=False, exit_on_error=False, verbose=False)
    except UnknownOptionError as error:
        raise InputError(f"{_describe_unknown_flag(error)} See `fastadv {command} --help`.") from None
    except CycloptsError as error:
        raise InputError(f"{str(error).strip()} See `fastadv {command} --help`.") from None
    if action is not receive_flags:
        app.help_print([])
        raise SystemExit(0)
    return {
        name: ",".join(value) if _is_repeatable(field_types.get(name)) else value
        for name, value in bound_arguments.arguments.items()
    }


def pop_config[Config](cls: type[Config], flags: dict[str, Any]) -> Config:
    """Build the dataclass `cls` from its fields in `flags`, and remove them from `flags`."""
    values = {name: flags.pop(name) for name in get_field_types(cls) if name in flags}
    return cls(**coerce_options(values, cls))
