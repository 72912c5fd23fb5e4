"""Times and sizes, as the client and the daemon both read and print them."""

import re

UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", text)):
        raise ValueError(f"{text!r} is not a time such as 90s, 30m, 12h or 7d.")
    return float(match[1]) * UNITS[match[2]]


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d"
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s" if minutes else f"{seconds}s"


def byte_count(text: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", text.upper())):
        raise ValueError(f"{text!r} is not a size such as 500MB, 200GB or 1.5TiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


def format_bytes(size: float, base: int = 1000, units: tuple[str, ...] = ("kB", "MB", "GB")) -> str:
    power = 1 + (size >= base**2) + (size >= base**3)
    return f"{size / base**power:,.1f} {units[power - 1]}"


def format_memory(size: float) -> str:
    return format_bytes(size, 1024, ("KiB", "MiB", "GiB"))
