"""Tables of cases whose rows are named by why they exist."""

import pytest


def table(names, rows):
    return pytest.mark.parametrize(names, rows.values(), ids=list(rows))
