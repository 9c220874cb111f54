"""Clouds of activations, alone and in pairs. Each caches the decompositions that several metrics share."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lab.errors import InputError
from lab.stats.arrays import Floats, is_constant

# A few dozen questions cannot estimate a covariance of full width, so it is taken in this many principal axes.
N_AXES = 16
# This is added to each variance, so that a covariance can be inverted.
RIDGE = 1e-6
# A variance below this share of another is only float32 rounding.
_NEGLIGIBLE_VARIANCE = 1e-12


class UndefinedMetricError(InputError):
    """A metric has no value for these clouds."""


class Cloud:
    """One condition's activations, as points [questions, width]."""

    def __init__(self, points: Floats) -> None:
        self.points = points
        self.mean = points.mean(0)
        self.is_constant = is_constant(points)

    @cached_property
    def centred(self) -> Floats:
        if len(self.points) == 1:
            raise UndefinedMetricError("a single vector has no spread")
        if self.is_constant:
            raise UndefinedMetricError("a cloud is constant, so it has no spread")
        return self.points - self.mean

    @cached_property
    def axes(self) -> Floats:
        """The cloud's own top principal axes."""
        return _principal_axes(self.centred, smaller_gram(self.centred))

    def covariance(self, axes: Floats) -> Floats:
        """Give the cloud's covariance in the axes [width, n_axes]."""
        projected = self.centred @ axes
        return projected.T @ projected / (len(projected) - 1) + RIDGE * np.eye(axes.shape[1])


class Clouds(list[Cloud]):
    """The clouds of all conditions, in an orthonormal basis of their span.

    Lengths and angles are the same in that basis, and it is often much narrower than the model.
    """

    def __init__(self, arrays: Sequence[Floats]) -> None:
        points = np.concatenate(arrays)
        if len(points) < points.shape[1]:
            points = np.transpose(np.linalg.qr(points.T, mode="r"))
        by_condition = np.split(np.ascontiguousarray(points), len(arrays))
        super().__init__(map(Cloud, by_condition))

    @cached_property
    def pooled_factor(self) -> Floats:
        """A matrix F for which `F.T @ F` is the covariance within a condition, pooled over all conditions."""
        degrees_of_freedom = len(self) * (len(self[0].points) - 1)
        return np.concatenate([cloud.centred for cloud in self]) / np.sqrt(degrees_of_freedom)


class Gaussians(NamedTuple):
    """Two clouds as Gaussians, in the principal axes of both together."""

    shift: Floats
    covariance_a: Floats
    covariance_b: Floats


class CloudPair:
    """Two clouds, `a` and `b`. `shift` is the mean of `b` minus the mean of `a`."""

    def __init__(self, clouds: Clouds, first: int, second: int) -> None:
        self.all_clouds = clouds
        self.a = clouds[first]
        self.b = clouds[second]
        self.shift = self.b.mean - self.a.mean

    @cached_property
    def stacked(self) -> Floats:
        """The points of `a` and then of `b`, centred on the mean of both."""
        return np.concatenate([self.a.centred - self.shift / 2, self.b.centred + self.shift / 2])

    @cached_property
    def gram(self) -> Floats:
        """The dot products between the stacked points."""
        return self.stacked @ self.stacked.T

    @cached_property
    def axes(self) -> Floats:
        """The top principal axes of the stacked points."""
        return _principal_axes(self.stacked, self.gram if _is_wide(self.stacked) else smaller_gram(self.stacked))

    @cached_property
    def gaussians(self) -> Gaussians:
        return Gaussians(self.shift @ self.axes, self.a.covariance(self.axes), self.b.covariance(self.axes))

    @cached_property
    def deltas(self) -> Floats:
        """For each question, its point in `b` minus its point in `a`."""
        return self.b.centred - self.a.centred + self.shift

    def is_negligible(self, differences: Floats) -> bool:
        """Say whether some differences between the clouds are only rounding."""
        return bool(np.mean(differences**2) <= _NEGLIGIBLE_VARIANCE * np.mean(self.a.points**2))


def smaller_gram(points: Floats) -> Floats:
    """Give the smaller of `X @ X.T` and `X.T @ X`, which have the same eigenvalues apart from zeros."""
    return points @ points.T if _is_wide(points) else points.T @ points


def _principal_axes(centred: Floats, gram: Floats) -> Floats:
    """Give the top axes [width, n_axes] from the points' `smaller_gram`, without any along which nothing varies."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    top = np.flatnonzero(eigenvalues > _NEGLIGIBLE_VARIANCE * eigenvalues[-1])[-N_AXES:]
    if _is_wide(centred):
        return centred.T @ (eigenvectors[:, top] / np.sqrt(eigenvalues[top]))
    return eigenvectors[:, top]


def _is_wide(points: Floats) -> bool:
    return len(points) <= points.shape[1]
