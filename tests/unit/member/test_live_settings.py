"""Which settings count as the last that worked, when edits and starts of the server overlap."""

import pytest

from agent.host.data_directory import StateDirectory
from agent.member.config.live_settings import LiveSettings
from agent.postgres.config import UserConfig
from agent.postgres.layout import Layout
from agent.settings.model import Settings
from agent.system.account import Account

GOOD, BAD, MENDED = (UserConfig({"shared_preload_libraries": name}, ()) for name in ("", "absent", "auto_explain"))


@pytest.fixture
def live(tmp_path):
    made = LiveSettings(
        Settings(), StateDirectory(Layout(tmp_path / "data", tmp_path, tmp_path / "run", Account.for_data(tmp_path)))
    )
    made.accept(GOOD)
    made.note_launch()
    return made


def test_an_edit_during_a_start_is_not_taken_for_one_that_worked(live):
    live.accept(BAD)
    live.note_start()
    assert live.config == BAD and not live.has_fallback
    live.note_launch()
    assert live.fall_back("no such library", to_last_start=True) and live.config == GOOD


def test_an_edit_during_a_start_is_not_blamed_for_its_failure(live):
    live.note_start()
    live.accept(BAD)
    live.note_launch()
    live.accept(MENDED)
    assert live.fall_back("no such library", to_last_start=True)
    assert (live.config, live.error) == (MENDED, None)
