"""Reads handwritten TOML files into typed tables, with errors that state what to change."""

import copy
import difflib
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from fedge.errors import FedgeError

MAX_FILE_BYTES = 2**20
T = TypeVar("T", bound=msgspec.Struct)

# Matches a value with a decimal comma, unless the comma could be a thousands separator.
_DECIMAL_COMMA_PATTERN = re.compile(
    r"^([ \t]*[\w.-]+[ \t]*=[ \t]*(?![1-9]\d{0,2},\d{3}\b)\d+),(\d+[ \t]*(?:#.*)?)$", re.M
)
# Replacements for the type names in msgspec's error messages.
_TYPE_DESCRIPTIONS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text in quotes",
    "bool": "true or false",
    "array": "a list in brackets",
    "object": "a table",
}


def read_config(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> dict[str, Any]:
    """Return the values of `source`, a TOML file or a mapping, with `overrides` applied.

    Each override has the form "table.key=value". Raise `FedgeError` if the file or an override is malformed.
    """
    raw_values = (
        copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _parse_toml_file(Path(source))
    )
    values = _normalize_keys(raw_values)
    for override in overrides:
        _apply_override(values, override)
    return values


def convert_config(values: Mapping[str, Any], struct_type: type[T], key_prefix: str = "") -> T:
    """Convert `values` to an instance of `struct_type`.

    Keys and choices are case-insensitive, and numbers may be quoted. Raise `FedgeError` for an unknown key
    or an invalid value, with `key_prefix` before the key's name.
    """
    try:
        normalized_values = _normalize_value(values, inspect.type_info(struct_type), key_prefix)
        return msgspec.convert(normalized_values, struct_type, strict=False)
    except msgspec.ValidationError as error:
        message, _, key_path = str(error).partition(" - at `$.")
        message = re.sub(r"`(\w+)[^`]*`", lambda match: _TYPE_DESCRIPTIONS.get(match[1], match[1]), message)
        message = message.replace("Expected", "must be").replace(", got", ", not")
        raise FedgeError(f"{key_prefix}{key_path.rstrip('`')} {message}.") from None


def match_choice(value: str, choices: Collection[str], key: str) -> str:
    """Return the member of `choices` that equals `value`, ignoring case, spaces, hyphens and underscores.

    Raise `FedgeError`, naming the setting `key`, if there is none.
    """
    for choice in choices:
        if _normalize_choice(choice) == _normalize_choice(value):
            return choice
    suggestion = _format_suggestion(value, choices)
    raise FedgeError(f"{key} can't be {value!r}.{suggestion} It is one of: {', '.join(choices)}.")


def _parse_toml_file(path: Path) -> dict[str, Any]:
    """Parse the file at `path`, accepting a byte order mark and decimal commas."""
    if not path.is_file():
        raise FedgeError(f"there is no file {path}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise FedgeError("the file is over 1 MiB. Is it the right one?")
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(_DECIMAL_COMMA_PATTERN.sub(r"\1.\2", text))
    except UnicodeDecodeError:
        raise FedgeError("the file is not UTF-8 text. Save it again as UTF-8.") from None
    except RecursionError:
        raise FedgeError("brackets are nested too deeply.") from None
    except ValueError as error:
        line_match = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(line_match[1]) - 1].strip()[:100] if line_match else ""
        raise FedgeError(
            f"{error}: {line!r}. Write key = value, with text in straight quotes, a dot in decimals, "
            "true and false in lower case, and # before a title or a comment."
        ) from None


def _apply_override(values: dict[str, Any], override: str) -> None:
    """Set the key that `override` names in `values`, creating its parent tables if necessary."""
    key_path, separator, value_text = override.partition("=")
    components = key_path.strip().split(".")
    # Components after the second are column names, which are case-sensitive.
    *table_names, key = [*map(_normalize_key, components[:2]), *components[2:]]
    table = values
    for table_name in table_names:
        child_table = table.get(table_name, {})
        if not isinstance(child_table, dict):
            raise FedgeError(f"--set {override}: {table_name} is not a table.")
        if table is values:
            child_table = _normalize_keys(child_table)
        table[table_name] = child_table
        table = child_table
    if not separator:
        raise FedgeError(f"--set {override} has no value. Write it like --set training.epochs=5.")
    try:
        table[key] = tomllib.loads(f"value = {value_text}")["value"]
    except (ValueError, RecursionError):
        table[key] = value_text.strip()  # The value is a string whose quotes the shell has removed.


def _normalize_choice(choice: str) -> str:
    return re.sub(r"[-_\s]", "", choice.lower())


def _normalize_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _normalize_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a shallow copy of `table` with normalized keys. Raise `FedgeError` if two keys collide."""
    normalized_table: dict[str, Any] = {}
    for key, value in table.items():
        normalized_key = _normalize_key(key)
        if normalized_key in normalized_table:
            raise FedgeError(f"{key} is given twice, in different spellings. Remove one.")
        normalized_table[normalized_key] = value
    return normalized_table


def _format_suggestion(name: str, choices: Collection[str]) -> str:
    """Return a sentence that suggests the choice whose last dotted component is nearest to `name`, or ""."""
    # The order is reversed so that the earliest choice wins if two share their last component.
    choice_by_suffix = {choice.rpartition(".")[2]: choice for choice in reversed(list(choices))}
    matches = difflib.get_close_matches(name.lower(), choice_by_suffix, n=1)
    return f" Did you mean {choice_by_suffix[matches[0]]}?" if matches else ""


def _list_keys(type_info: inspect.Type, key_prefix: str) -> list[str]:
    """List the dotted keys of the table `type_info`, followed by those of its nested tables."""
    if not isinstance(type_info, inspect.StructType):
        return []
    keys = [key_prefix + field.name for field in type_info.fields]
    for field in type_info.fields:
        keys += _list_keys(field.type, f"{key_prefix}{field.name}.")
    return keys


def _normalize_value(
    value: Any, type_info: inspect.Type, key_prefix: str, all_keys: Sequence[str] = ()
) -> Any:
    """Return `value` with its keys and choices in the spelling that `type_info` declares, recursively.

    Raise `FedgeError` for an unknown key, with a suggestion from `all_keys`, the keys of the root table.
    """
    if isinstance(type_info, inspect.StrType) and type(value) is int:
        return str(value)
    member_types = type_info.types if isinstance(type_info, inspect.UnionType) else (type_info,)
    for member_type in member_types:
        if isinstance(member_type, inspect.LiteralType) and isinstance(value, str):
            return match_choice(value, [str(choice) for choice in member_type.values], key_prefix.rstrip("."))
        if isinstance(member_type, inspect.VarTupleType) and isinstance(value, list):
            if isinstance(member_type.item_type, inspect.LiteralType):
                return [_normalize_value(item, member_type.item_type, key_prefix) for item in value]
        elif isinstance(member_type, inspect.StructType):
            type_info = member_type
    if not (isinstance(type_info, inspect.StructType) and isinstance(value, Mapping)):
        return value

    field_types = {field.name: field.type for field in type_info.fields}
    table_keys = [key_prefix + name for name in field_types]
    all_keys = all_keys or _list_keys(type_info, key_prefix)
    normalized_table = {}
    for key, item in _normalize_keys(value).items():
        if key not in field_types:
            hint = _format_suggestion(key, [*table_keys, *all_keys])
            hint = hint or f" The keys here are: {', '.join(field_types) or 'none'}."
            raise FedgeError(f"{key_prefix}{key[:80]} is not a setting.{hint}")
        normalized_table[key] = _normalize_value(item, field_types[key], f"{key_prefix}{key}.", all_keys)
    return normalized_table
