"""Which of pg_rewind's failures end in a clone."""

import pytest

from agent.host.rewind import lasting_rewind_failure

BEGINNING = "pg_rewind: connected to server\npg_rewind: servers diverged at WAL location 0/3000000 on timeline 1\n"


@pytest.mark.parametrize("level", ["error", "fatal"])
@pytest.mark.parametrize(
    "cause",
    [
        "could not find previous WAL record at 0/2000060",
        "full_page_writes must be enabled in the source server",
        'could not open directory "/data/connection-logs": Permission denied',
    ],
)
def test_a_fault_of_the_data_lasts(level, cause):
    assert lasting_rewind_failure(f"{BEGINNING}pg_rewind: {level}: {cause}") == cause


@pytest.mark.parametrize(
    "cause",
    [
        'could not open file "/data/global/pg_control" for reading: Too many open files',
        "source and target clusters are from different systems",
        'connection to server on socket "/x/.s.PGSQL.1" failed: Connection refused\n\tIs the server running?',
    ],
)
def test_a_fault_of_the_surroundings_is_tried_again(cause):
    assert lasting_rewind_failure(f"{BEGINNING}pg_rewind: error: {cause}") is None
