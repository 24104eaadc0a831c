"""Lengths of time, as people type them."""

import re

import click

SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def duration(text: str) -> float:
    """Parse an option such as 10m into seconds."""
    if not (match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([smhdw]?)", text.strip())):
        raise click.BadParameter(f"A duration is such as 90s, 10m, 2h or 7d, not {text!r}.")
    return float(match[1]) * SECONDS_IN[match[2]]
