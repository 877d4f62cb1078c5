"""The samples of one scrape, and their text."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from prometheus_client import Metric

PREFIX = "pgpod_"
Kind = Literal["gauge", "counter", "histogram", "unknown"]
_Sample = tuple[str, dict[str, str], float]


@dataclass(frozen=True)
class Family:
    name: str
    kind: Kind
    help: str
    labels: tuple[str, ...] = ()


def family(name: str, help: str, *labels: str) -> Family:
    """A counter if its name ends in `_total`, else a gauge."""
    return Family(PREFIX + name, "counter" if name.endswith("_total") else "gauge", help, labels)


class Histogram:
    """Rejected: prometheus_client's own, whose locks and label look-up cost a twentieth of a status request."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    @property
    def buckets(self) -> list[tuple[float, float]]:
        return list(zip((*self._bounds, math.inf), accumulate(self._counts), strict=True))


class Page:
    def __init__(self) -> None:
        self._samples: dict[Family, list[_Sample]] = {}

    def __len__(self) -> int:
        return sum(map(len, self._samples.values()))

    def add(self, family: Family, value: float | None, labels: Iterable[str] = ()) -> None:
        """An unknown value is left out, and never shown as 0."""
        if value is not None:
            sample = (family.name, dict(zip(family.labels, labels, strict=True)), float(value))
            self._samples.setdefault(family, []).append(sample)

    def add_histogram(
        self, family: Family, buckets: Sequence[tuple[float, float]], total: float, labels: Iterable[str]
    ) -> None:
        """Each bucket is an upper bound and a running count; the last bound is infinity."""
        named = dict(zip(family.labels, labels, strict=True))
        samples = self._samples.setdefault(family, [])
        for bound, count in buckets:
            samples.append((f"{family.name}_bucket", named | {"le": str(bound).replace("inf", "+Inf")}, count))
        samples.append((f"{family.name}_sum", named, total))
        samples.append((f"{family.name}_count", named, buckets[-1][1]))

    def extend(self, other: "Page") -> None:
        for family, samples in other._samples.items():
            self._samples.setdefault(family, []).extend(samples)

    def render(self, earlier: "RenderedFamilies | None" = None) -> bytes:
        """Most families are as in the last scrape, so `earlier` keeps their text. It is brought up to date."""
        if earlier is None:
            return b"".join(_FamilyPage(*each).render() for each in self._samples.items())
        for family in earlier.keys() - self._samples.keys():
            del earlier[family]
        for family, samples in self._samples.items():
            if family not in earlier or earlier[family][0] != samples:
                earlier[family] = samples, _FamilyPage(family, samples).render()
        return b"".join(earlier[family][1] for family in self._samples)


RenderedFamilies = dict[Family, tuple[list[_Sample], bytes]]


@dataclass
class _FamilyPage:
    """One family, as a collector of prometheus_client's."""

    family: Family
    samples: list[_Sample]

    def collect(self) -> Iterator["Metric"]:
        from prometheus_client.core import Metric, Sample

        family = self.family
        name = family.name.removesuffix("_total") if family.kind == "counter" else family.name
        metric = Metric(name, family.help, family.kind)
        metric.samples = [Sample(*sample) for sample in self.samples]
        yield metric

    def render(self) -> bytes:
        # Imported at the first scrape, so that it does not delay the agent's start.
        from prometheus_client import generate_latest

        return generate_latest(self)
