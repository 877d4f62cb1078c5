"""Writes the member's replication settings, passwords and certificates into PostgreSQL's configuration."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from agent.postgres.config import Configuration, UserConfig, synchronous_standby_names
from agent.postgres.layout import Layout
from agent.rules.replication import ReplicationSettings
from agent.settings.model import Settings
from agent.settings.secrets import Secrets
from agent.system.tls import Certificates


class LocalConfig(Configuration):
    def __init__(self, settings: Settings, layout: Layout, secrets: Secrets, certificates: Certificates) -> None:
        super().__init__(settings, layout)
        self._secrets = secrets
        self._certificates = certificates

    def refresh_credentials(self) -> None:
        self.write_credentials(self._secrets.read("replication_password"), self._certificates.pems)

    def write(
        self,
        user: UserConfig,
        replication: ReplicationSettings,
        more_parameters: Mapping[str, str],
        reload_later: Callable[[], object] | None = None,
    ) -> bool:
        self.refresh_credentials()
        from_thread = reload_later and partial(asyncio.get_running_loop().call_soon_threadsafe, reload_later)
        return self.render(user, self._parameters(replication, more_parameters), self._certificates.pems, from_thread)

    def _parameters(self, replication: ReplicationSettings, more_parameters: Mapping[str, str]) -> dict[str, str]:
        parameters = dict(more_parameters)
        if number := replication.synchronous_replicas:
            parameters["synchronous_standby_names"] = synchronous_standby_names(number, replication.sync_standbys)
        if endpoints := replication.endpoints:
            parameters["primary_conninfo"] = self.conninfo(endpoints, replication.application_name, replication.ips)
            parameters["primary_slot_name"] = replication.slot
        if replication.retries_quickly:
            parameters["wal_retrieve_retry_interval"] = "100ms"
        if replication.ignores_archive and "restore_command" in parameters:
            parameters["restore_command"] = ""
        if replication.ignores_apply_delay:
            parameters["recovery_min_apply_delay"] = "0"
        return parameters
