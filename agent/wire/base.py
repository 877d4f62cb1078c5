"""The spelling rules that every JSON body follows."""

from datetime import UTC, datetime

from pydantic import BaseModel, ConfigDict
from pydantic.alias_generators import to_camel


class Model(BaseModel):
    """Ignores unknown keys, so that releases can be mixed."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        validate_by_name=True,
        serialize_by_alias=True,
        frozen=True,
        defer_build=True,
        use_attribute_docstrings=True,
    )


class InternalModel(Model):
    """For a form that no documentation is generated from. Reading a class's docstrings means parsing its source."""

    model_config = ConfigDict(use_attribute_docstrings=False)


def rfc3339(epoch_seconds: float) -> str:
    return datetime.fromtimestamp(epoch_seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
