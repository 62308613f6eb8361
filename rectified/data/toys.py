"""The two-dimensional distributions of Tong et al.'s benchmark."""

from dataclasses import dataclass

import numpy as np

from rectified import keys
from rectified.data.distributions import Distribution
from rectified.keys import Key
from rectified.pairs import Draw


def _blurred(points: np.ndarray, noise: float, generator: np.random.Generator) -> np.ndarray:
    return (points + noise * generator.standard_normal(points.shape)).astype(np.float32)


@dataclass(frozen=True)
class EightGaussians:
    """Eight equal Gaussians around a circle."""

    radius: float = 5.0
    std: float = 1.0

    def sample(self, key: Key, n: int) -> Draw:
        generator = keys.generator(key)
        angle = generator.integers(8, size=n) * np.pi / 4
        return Draw(
            _blurred(self.radius * np.c_[np.cos(angle), np.sin(angle)], self.std, generator)
        )


@dataclass(frozen=True)
class Moons:
    """Two interleaved half circles of radius one, blurred by `noise`, then scaled and shifted."""

    noise: float = 0.05
    scale: float = 2.0
    shift: tuple[float, float] = (-1.0, 0.0)

    def sample(self, key: Key, n: int) -> Draw:
        generator = keys.generator(key)
        angle = generator.uniform(0, np.pi, n)
        arc = np.c_[np.cos(angle), np.sin(angle)]
        points = np.where(generator.random((n, 1)) < 0.5, arc, [1, 0.5] - arc)
        return Draw(_blurred(self.scale * points + self.shift, self.scale * self.noise, generator))


@dataclass(frozen=True)
class SCurve:
    """Two three-quarter circles that form an S, blurred by `noise`, then scaled."""

    noise: float = 0.05
    scale: float = 1.5

    def sample(self, key: Key, n: int) -> Draw:
        generator = keys.generator(key)
        angle = generator.uniform(-1.5 * np.pi, 1.5 * np.pi, n)
        points = np.c_[np.sin(angle), np.sign(angle) * (np.cos(angle) - 1)]
        return Draw(_blurred(self.scale * points, self.scale * self.noise, generator))


# The benchmark gives its wide moons a standard deviation of 7 over both coordinates together.
_MOONS_MEAN, _MOONS_STD = 0.375, 0.723
_WIDE = 7 / _MOONS_STD

TOYS: dict[str, Distribution] = {
    "eight-gaussians": EightGaussians(),
    "moons": Moons(),
    "s-curve": SCurve(),
    "wide-eight-gaussians": EightGaussians(radius=12.0, std=1.5),
    "wide-moons": Moons(noise=0.1, scale=_WIDE, shift=(-_WIDE * _MOONS_MEAN,) * 2),
}
