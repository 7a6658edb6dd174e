"""Versioned JSON for workloads, networks and schedules."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from itertools import islice
from typing import Any, ClassVar, TypeVar

from ascwfbp.base import checks
from ascwfbp.base.files import write_whole

MAX_FILE_BYTES = 64 * 2**20
MAX_ENTRIES = 100_000
MAX_VALUES = 2_000_000  # A value of 3 bytes in the file can take 200 in memory.
OPTIONAL = {"optional": True}  # Marks a field that older readers lack: None is not written.
_TENSOR = re.compile(r'"(?:tensor|ready_seconds)"\s*:')

T = TypeVar("T")
D = TypeVar("D", bound="Document")


class Document:
    """Base of the dataclasses that are saved as a JSON object with `kind` and `version`."""

    KIND: ClassVar[str]
    NEWEST_VERSION: ClassVar[int] = 1

    @property
    def format_version(self) -> int:
        """The oldest version that can hold it, so that older readers take all that they can."""
        return 1

    def to_json(self) -> str:
        fields = {"kind": self.KIND, "version": self.format_version, **_fields(self)}
        lines = (f" {json.dumps(name)}: {_encode(value)}" for name, value in fields.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls: type[D], text: str | bytes) -> D:
        fields = _decode(text, cls.KIND)
        kind, version = fields.pop("kind", None), fields.pop("version", None)
        if kind != cls.KIND:
            found = "it has no 'kind'" if kind is None else f"its kind is {checks.show(kind)}"
            raise ValueError(f"not a {cls.KIND}: {found}")
        if checks.whole(version, "version", low=1) > cls.NEWEST_VERSION:
            raise ValueError(
                f"this {cls.KIND} has format version {version}, and this ascwfbp reads up to "
                f"{cls.NEWEST_VERSION}: upgrade ascwfbp"
            )
        return build(cls, fields, cls.KIND)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file in one piece: a reader sees the old contents or the new."""
        write_whole(path, self.to_json().encode())

    @classmethod
    def load(cls: type[D], path: str | os.PathLike[str]) -> D:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        try:
            return cls.from_json(data)
        except ValueError as error:
            raise ValueError(f"{checks.escaped(os.fspath(path))}: {error}") from None


def build(kind: type[T], fields: object, where: str) -> T:
    """Make a dataclass from a JSON object. Its `PARTS` give the types of nested objects."""
    if not isinstance(fields, dict):
        raise ValueError(f"{where} must be a JSON object, not {checks.show(fields)}")
    known = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    for name in fields:
        if name not in known:
            raise ValueError(f"{where} has an unknown field {checks.show(name)}")
        if isinstance(fields[name], list) and (count := len(fields[name])) > MAX_ENTRIES:
            raise ValueError(f"{where}.{name} has {count:,} entries: the limit is {MAX_ENTRIES:,}")
    for name, field in known.items():
        if name not in fields and field.default is dataclasses.MISSING:
            raise ValueError(f"{where} lacks the field {name!r}")
    for name, part in getattr(kind, "PARTS", {}).items():
        value = fields.get(name)
        if value is None and known[name].metadata == OPTIONAL:
            continue
        if isinstance(value, list):
            fields[name] = [build(part, v, f"{where}.{name}[{i}]") for i, v in enumerate(value)]
        else:
            fields[name] = build(part, value, f"{where}.{name}")
    try:
        return kind(**fields)
    except ValueError as error:
        raise ValueError(f"{where}: {error}") from None


def parse(text: str) -> Any:
    """`json.loads`, once it is sure to fit in memory."""
    if sum(map(text.count, ",[{")) > MAX_VALUES:
        raise ValueError(f"the JSON has more than {MAX_VALUES:,} values")
    return json.loads(text)


def _fields(value: Any) -> dict[str, Any]:
    pairs = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
    return {field.name: v for field, v in pairs if v is not None or field.metadata != OPTIONAL}


def _encode(value: object) -> str:
    """One gradient or transfer a line, so that two files can be compared with diff."""
    if isinstance(value, tuple) and value:
        return "[\n" + ",\n".join(f"  {json.dumps(v, default=_fields)}" for v in value) + "\n ]"
    return json.dumps(value, default=_fields)


def _decode(text: str | bytes, kind: str) -> dict[str, Any]:
    if len(text) > MAX_FILE_BYTES:
        raise ValueError(f"a {kind} may take at most {MAX_FILE_BYTES // 2**20} MiB")
    try:
        text = text if isinstance(text, str) else text.decode(json.detect_encoding(text))
        if any(islice(_TENSOR.finditer(text), MAX_ENTRIES, None)):
            raise ValueError(f"the {kind} has more than {MAX_ENTRIES:,} tensors")
        fields = parse(text.removeprefix("\ufeff"))
    except json.JSONDecodeError as error:
        cause = f"{error.msg}: line {error.lineno}, column {error.colno}"
        raise ValueError(f"not a {kind}: the JSON is truncated or invalid ({cause})") from None
    except UnicodeDecodeError:
        raise ValueError(f"not a {kind}: expected JSON text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise ValueError(f"not a {kind}: the JSON is nested too deeply") from None
    if not isinstance(fields, dict):
        raise ValueError(f"not a {kind}: expected a JSON object")
    return fields
