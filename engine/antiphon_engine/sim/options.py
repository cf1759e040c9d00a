"""What `--sim-options` may say."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from antiphon_engine.cascade import Deadlines
from antiphon_engine.contract.errors import StartupError


class SimOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    step_ms: float = Field(default=6, ge=0)
    """A step's fixed cost. With 0, steps take no time at all, whatever the batch."""
    step_ms_per_stream: float = Field(default=0.15, ge=0)
    token_ms: float = Field(default=0, ge=0)
    voice_pace: float = Field(default=0, ge=0)
    """Seconds that the voice takes to make a second of audio."""
    duplex: bool = False
    drafts: bool = True
    fault: Literal["stall", "no_final", "blanks", "die"] | None = None
    fault_after_s: float = Field(default=0, ge=0)
    """How far into a request's audio the fault strikes."""
    fault_count: int | None = Field(default=None, ge=1)
    """How many requests it strikes. None means all."""
    restart_s: float = Field(default=1, ge=0)
    deadline_s: float = Field(default=Deadlines().stall_s, gt=0)


def parse_options(options: Mapping[str, object]) -> SimOptions:
    try:
        return SimOptions.model_validate(dict(options))
    except ValidationError as error:
        first = error.errors()[0]
        name = first["loc"][0]
        if first["type"] == "extra_forbidden":
            known = ", ".join(SimOptions.model_fields)
            raise StartupError(f"--sim-options has no option {name!r}. Use: {known}.") from None
        raise StartupError(
            f"--sim-options: {name} cannot be {first['input']!r}. {first['msg']}."
        ) from None
