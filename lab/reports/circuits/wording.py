"""How the reports of patching and attribution write their numbers."""

import math


def decimals_for(largest: float) -> int:
    """Give two decimals, or as many more as it takes to show two digits of the largest figure."""
    return max(2, 1 - math.floor(math.log10(abs(largest) or 1)))
