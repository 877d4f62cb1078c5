"""Checks and recovers a data directory that a tool such as pgBackRest or barman restored."""

from collections.abc import Mapping

from agent.host.installation import Installation
from agent.postgres import prepared
from agent.postgres.data_directory import mark_as_standby
from agent.system.files import sync_path
from agent.system.waiting import finish_in_thread
from agent.wire.errors import OperationalError


class LocalOutsideRestore:
    def __init__(self, local: Installation) -> None:
        self._local = local
        self._pgdata = local.layout.pgdata

    def _recovery_settings(self) -> dict[str, str]:
        own_file = self._local.settings.postgres_config_file or self._pgdata / "postgresql.conf"
        return prepared.recovery_settings(own_file, self._pgdata / "postgresql.auto.conf")

    def target(self) -> str | None:
        pgdata, wanted = self._pgdata, self._recovery_settings()
        target = prepared.target_in(wanted)
        signals = prepared.RECOVERY_SIGNAL, prepared.UNDER_WAY, "standby.signal"
        if not any((pgdata / name).exists() for name in signals):
            raise OperationalError(
                f"PGDATA is a base backup without its WAL; to recover it, create {pgdata / prepared.RECOVERY_SIGNAL}, "
                "after adding any recovery target to postgresql.auto.conf. Never delete backup_label"
            )
        # A tool that has just restored leaves a command or a target. Without either, the old target may still be meant.
        if not (target or "restore_command" in wanted) and (old := prepared.disabled_target(pgdata)):
            raise OperationalError(
                f"PGDATA is to be recovered, and its postgresql.auto.conf has {old} commented out; "
                "remove the comment mark to stop there, or delete that line to recover to the end of WAL"
            )
        action = wanted.get("recovery_target_action", "promote").lower()
        if target and action != "promote":
            raise OperationalError(
                f"PGDATA was restored with recovery_target_action = {action}, and pgpod can only open it at the "
                "target; set that to promote in postgresql.auto.conf, or inspect the data with a plain PostgreSQL first"
            )
        return target

    def has_begun(self) -> bool:
        return (self._pgdata / prepared.UNDER_WAY).exists()

    def check_may_recover(self) -> None:
        if self._local.settings.archive_command and prepared.has_archiving_disabled(self._pgdata):
            raise OperationalError(
                "PGDATA was restored with archive_mode = off, and PGPOD_ARCHIVE_COMMAND would archive it all the same, "
                "perhaps into its source's repository; unset that setting, or, if the repository is this cluster's "
                "own, delete that line from postgresql.auto.conf"
            )

    async def recover(self, parameters: Mapping[str, str]) -> None:
        from agent.archive.restore.outside_recovery import OutsideRecovery

        local = self._local
        recovery = OutsideRecovery(local.settings, local.layout, local.programs, local.children)
        await recovery.run(self._recovery_settings(), parameters)

    async def make_standby(self) -> None:
        def convert() -> None:
            mark_as_standby(self._local.layout, self._pgdata)
            (self._pgdata / prepared.RECOVERY_SIGNAL).unlink(missing_ok=True)
            sync_path(self._pgdata)

        await finish_in_thread(convert)
