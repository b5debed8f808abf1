"""Sizes, counts and durations, as people write them."""

import re

BYTES = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
BYTES |= {"kib": 2**10, "mib": 2**20, "gib": 2**30, "tib": 2**40, "m": 10**6, "g": 10**9}
RATES = {"mbit": 10**6 // 8, "gbit": 10**9 // 8, "mb": 10**6, "gb": 10**9}  # bytes a second
COUNTS = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def parse(text: str, units: dict[str, int], example: str) -> int:
    found = re.fullmatch(r"(\d[\d_]*(?:\.\d*)?(?:e\+?\d{1,2})?)\s*([a-z]*)", text.strip().lower())
    if not found or (found[2] and found[2] not in units):
        raise ValueError(f"write it like {example}")
    return round(float(found[1]) * units.get(found[2], 1))


def size(count: float) -> str:
    if abs(count) >= 1e9:
        return f"{count / 1e9:.2f} GB"
    return f"{count / 1e6:.0f} MB" if abs(count) >= 1e7 else f"{count / 1e6:.1f} MB"


def number(count: float) -> str:
    for suffix, unit in (("B", 1e9), ("M", 1e6)):
        if count >= unit:
            return f"{count / unit:.1f}{suffix}"
    return f"{count:,.0f}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours / 24:.1f} days"
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
