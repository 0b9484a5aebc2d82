"""Amounts as people write them: `20GiB`, `400Gbit/s`, `300T`."""

import math
import re

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4, "p": 5}
_AMOUNT = re.compile(r"(\d+\.?\d*(?:e[+-]?\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?([a-z/]*)", re.I)


def _parse(text: str, units: dict[str, float]) -> float | None:
    match = _AMOUNT.fullmatch(text.strip().replace("_", ""))
    if match is None or match[4].lower() not in units:
        return None
    scale = (1024 if match[3] else 1000) ** _POWERS[(match[2] or "").lower()]
    amount = float(match[1]) * scale * units[match[4].lower()]
    return amount if math.isfinite(amount) else None


def parse_bytes(text: str) -> int | None:
    """The bytes in `512MB`, `1.5GiB` or `1e9`, or `None` if the text is no size."""
    amount = _parse(text, {"": 1, "b": 1})
    return None if amount is None else int(amount)


def parse_count(text: str) -> int | None:
    """The number in `4M` or `4e6`. As in batch sizes, `K` is 1,024 and `M` is its square."""
    amount = _parse(re.sub(r"(?<=[kKmM])$", "i", text.strip().replace(",", "")), {"": 1})
    return None if amount is None else int(amount)


def parse_bandwidth(text: str) -> float | None:
    """The bytes a second in `25GB/s`, `400Gbit/s` or `25e9`."""
    bits = dict.fromkeys(("bit", "bit/s", "bps"), 1 / 8)
    # Only its case tells Gb from GB.
    text = re.sub(r"(?<=[kKMGT])b(?=/s$|$)", "bit", text.strip())
    return _parse(text, {"": 1, "b": 1, "b/s": 1, **bits})


def parse_flops(text: str) -> float | None:
    """The operations a second in `300T`, `300TFLOPS` or `3e14`."""
    return _parse(text, dict.fromkeys(("", "flop", "flops", "flop/s"), 1))


def parse_seconds(text: str) -> float | None:
    """The seconds in `50us`, `0.2ms` or `1e-4`."""
    number, unit = re.fullmatch(r"(.*?)\s*([mu]?s)?", text.strip(), re.S).groups()  # type: ignore[union-attr]
    amount = _parse(number, {"": 1}) if number[-1:].isdigit() else None
    return None if amount is None else amount * {"ms": 1e-3, "us": 1e-6}.get(unit, 1)


def format_bytes(count: float) -> str:
    return _format(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def format_decimal(amount: float, unit: str) -> str:
    return _format(amount, 1000, tuple(prefix + unit for prefix in ("", *"kMGTPE")))


def format_seconds(seconds: float) -> str:
    return _format(seconds * 1e6, 1000, ("us", "ms", "s"))


def _format(amount: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while amount >= base and power < len(units) - 1:
        amount, power = amount / base, power + 1
    digits = 0 if amount >= 100 or amount == int(amount) else 1 if amount >= 10 else 2
    return f"{amount:.{digits}f} {units[power]}"
