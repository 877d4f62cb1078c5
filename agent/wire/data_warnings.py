"""The codes of the warnings about a member's data and configuration files."""

from enum import StrEnum


class WarningCode(StrEnum):
    ACCESS_WIDENED = "access_widened"
    CONFIGURATION_MISSING = "configuration_missing"
    DELAYED_CANDIDATE = "delayed_candidate"
    INACTIVE_SLOT = "inactive_slot"
    PARAMETER_OVERRIDDEN = "parameter_overridden"
    UNREADABLE_FILE = "unreadable_file"
