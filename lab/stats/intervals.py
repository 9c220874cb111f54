"""A figure with its 95% interval. The forms differ only in the fields that run folders store for them."""

from pydantic import BaseModel


class Interval(BaseModel):
    """The base of every figure that has a 95% interval from `low` to `high`, and a sample size `n`.

    Each form declares its own fields, because their order is the order of a table's columns.
    """

    @property
    def centre(self) -> float:
        """The figure itself, whether its field is called `value` or `rate`."""
        raise NotImplementedError


class Estimate(Interval):
    """A figure whose interval is None when there are too few clusters to give one."""

    value: float
    low: float | None = None
    high: float | None = None
    n: int

    @property
    def centre(self) -> float:
        return self.value

    @staticmethod
    def of(value: float, interval: "Estimate | None", n: int) -> "Estimate":
        """Give the value with the ends of `interval`, if there is one."""
        if interval is None:
            return Estimate(value=value, n=n)
        return Estimate(value=value, low=interval.low, high=interval.high, n=n)


class Score(Estimate):
    """An estimate that always has an interval."""

    low: float
    high: float
    missing: int = 0
    """The number of values that could not be measured. `n` does not count them."""

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        missing = f", {self.missing} missing" if self.missing else ""
        return f"{self.value:.3g} ({self.low:.3g} to {self.high:.3g}, n = {self.n}{missing})"


class Rate(Interval):
    """The share of `n` trials that were hits."""

    rate: float
    low: float
    high: float
    n: int

    @property
    def centre(self) -> float:
        return self.rate

    def __str__(self) -> str:
        return f"{self.rate:.1%} ({self.low:.1%} to {self.high:.1%}, n = {self.n})"
