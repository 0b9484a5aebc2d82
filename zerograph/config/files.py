"""Turns a config file into a dict. Its content tells Hjson from YAML, and not its name."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from zerograph.errors import ConfigError

_LARGEST = 2**20
_DEEPEST = 32
_NOT_HJSON, _NOT_YAML = "this is not JSON or Hjson", "this is not JSON or YAML"
# Hjson starts with a bracket or a slash, after any `#` comments. YAML's block style never does.
_HJSON_START = re.compile(r"(?:\s|#[^\n]*)*+[{\[/]")


class Block(dict[Any, Any]):
    """A block of a file, which remembers the keys that it had more than once."""

    repeated: tuple[Any, ...] = ()

    @classmethod
    def of(cls, pairs: list[tuple[Any, Any]]) -> "Block":
        block = cls(pairs)
        block.repeated = tuple(key for key, n in Counter(k for k, _ in pairs).items() if n > 1)
        return block


def load_file(path: Path) -> Mapping[str, Any]:
    """Return the keys in a DeepSpeed config file."""
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_LARGEST + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    if len(raw) > _LARGEST:
        raise ConfigError(f"{path} is over 1 MiB, which no config is. Check the path.")
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    text = re.sub(r"\r\n?", "\n", text)
    try:
        content = _parse(text, path)
    except RecursionError:
        raise _too_deep(path) from None
    if not isinstance(content, dict) or not (content or "{" in text):
        raise ConfigError(f"{path} holds no settings. It should be one {{...}} block of keys.")
    return content


def _values_in(value: Any) -> Iterable[Any] | None:
    if isinstance(value, Mapping):
        return value.values()
    return value if isinstance(value, list | tuple) else None


def require_small(root: Any, source: object, children: Callable[[Any], Any] = _values_in) -> None:
    """Raise for settings that are nested too deep, or refer to themselves."""
    pending, count = [(root, 1)], 0
    while pending:
        value, depth = pending.pop()
        if (inner := children(value)) is not None:
            if depth > _DEEPEST:
                raise _too_deep(source)
            pending += ((child, depth + 1) for child in inner)
        if (count := count + 1) > _LARGEST // 2:
            raise ConfigError(f"{source} stands for over 1 MiB of settings. Remove its aliases.")


def repeated_keys(block: Any, prefix: str = "") -> Iterator[str]:
    """Yield a problem for each key that a block, or one inside it, had more than once."""
    for key in map(str, getattr(block, "repeated", ())):
        if not key.startswith("_"):
            yield f"'{prefix}{key}' appears twice. Keep one."
    for key, value in block.items():
        if isinstance(value, Mapping):
            yield from repeated_keys(value, f"{prefix}{key}.")


def _parse(text: str, path: Path) -> Any:
    if _HJSON_START.match(text):
        first, second, may_be_second = _hjson, _yaml, path.suffix.lower() in (".yaml", ".yml")
    else:
        # Hjson allows leaving out the outer braces.
        first, second, may_be_second = _yaml, _hjson, "{" in text or '",' in text
        if text.lstrip().startswith('"') and not re.search(r":\s*\n\s+[^{\[\s]", text):
            first, second = second, first
    complaints = []
    for parse in (first, second) if may_be_second else (first,):
        try:
            return parse(text, path)
        except SyntaxError as error:
            complaints.append(f"{path}, {error}. Mend the file.")
    raise ConfigError(complaints[0])


# The parsers load on first use, so that a checkout runs where nothing can be installed.


def _hjson(text: str, path: Path) -> Any:
    import hjson

    try:
        return hjson.loads(text, object_pairs_hook=Block.of)
    except hjson.HjsonDecodeError as error:
        raise SyntaxError(f"line {error.lineno}: {_NOT_HJSON} ({error.msg})") from None
    except (IndexError, ValueError, OverflowError):
        line = text.rstrip().count("\n") + 1
        raise SyntaxError(f"line {line}: {_NOT_HJSON} (cut short, or a huge number)") from None


def _yaml(text: str, path: Path) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):  # type: ignore[misc]
        pass

    def block(loader: Loader, node: Any) -> Block:
        # A key may override one that `<<` merges in.
        own = Block.of([(str(key.value), None) for key, _ in node.value])
        result = Block(loader.construct_mapping(node, deep=True))
        result.repeated = own.repeated
        return result

    def children(node: Any) -> Iterable[Any] | None:
        if isinstance(node, yaml.MappingNode):
            return (part for pair in node.value for part in pair)
        return node.value if isinstance(node, yaml.SequenceNode) else None

    Loader.add_constructor("tag:yaml.org,2002:map", block)
    try:
        loader = Loader(text)
        root = loader.get_single_node()
        # YAML's aliases can make a few lines stand for billions of values.
        require_small(root, path, children)
        return root and loader.construct_document(root)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SyntaxError(f"line {line}: {_NOT_YAML} ({error.problem})") from None
    except (yaml.YAMLError, ValueError) as error:
        line = text.count("\n", 0, getattr(error, "position", 0)) + 1
        raise SyntaxError(f"line {line}: {_NOT_YAML} ({str(error).splitlines()[0]})") from None


def _too_deep(source: object) -> ConfigError:
    return ConfigError(f"{source} is nested over {_DEEPEST} deep, which no config is. Check it.")
