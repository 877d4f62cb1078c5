"""Long, repetitive input for parsers. At these sizes, one that takes quadratic time runs into the test's time limit."""

from hypothesis import settings
from hypothesis import strategies as st

from tests.harness.seeded import seeded

MEGABYTE = 1 << 20
few = settings(seeded, max_examples=12)


def mixtures(*pieces, most=12):
    """Short texts, made of the pieces that mean something to a parser."""
    return st.lists(st.sampled_from(pieces), max_size=most).map("".join)


def flood(start, unit, end="", size=MEGABYTE):
    return start + unit * (size // len(unit)) + end


def floods(*pieces, size=MEGABYTE):
    """Generates a prefix, one short text repeated up to `size`, and a suffix."""
    short = mixtures(*pieces, most=3)
    return st.builds(flood, short, short.filter(bool), short, st.just(size))
