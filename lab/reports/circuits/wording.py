"""How the reports of patching and attribution write their numbers."""

import math


def decimals_for(largest: float) -> int:
    """Give two decimals, or as many more as it takes to show two digits of the largest figure."""
    return max(2, 1 - math.floor(math.log10(abs(largest) or 1)))


def counted(number: int, noun: str) -> str:
    """Write "1 pair" or "8 pairs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
