"""Random pauses and identifiers, never secrets. The simulator installs a seeded generator."""

import random

_generator: random.Random = random.SystemRandom()


def uniform(low: float, high: float) -> float:
    return _generator.uniform(low, high)


def hex_id(digits: int = 32) -> str:
    return f"{_generator.getrandbits(4 * digits):0{digits}x}"


def install(generator: random.Random) -> None:
    global _generator
    _generator = generator
