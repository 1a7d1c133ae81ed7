"""Reporting ids that lay outside their tables."""

from collections.abc import Mapping


def describe_out_of_range(counts: Mapping[str, int]) -> list[str]:
    return [
        f"{count:,} id(s) of {feature!r} lay outside its table and counted as unknown"
        for feature, count in sorted(counts.items())
    ]
