"""What a client may ask for, and within which limits."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from tercet.data import limits
from tercet.data.records import Message
from tercet.data.rows import Row
from tercet.data.turns import read_turns

MOST_BYTES = 1_000_000  # in a request
MOST_MESSAGES = 1000
MOST_CHOICES = 16
# Ignoring one of these would give another kind of reply than the client expects. Each has its idle value here.
UNSUPPORTED = {"tools": [], "functions": [], "logit_bias": {}, "logprobs": False, "response_format": {"type": "text"}}
UNSUPPORTED |= {"frequency_penalty": 0, "presence_penalty": 0}

Messages = Annotated[list[dict[str, Any]], Field(min_length=1, max_length=MOST_MESSAGES)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=200)]],
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    Field(max_length=16),
]


def turns(messages: Messages) -> list[Message]:
    return read_turns(Row(), messages)


class Body(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        return {name: one for name, one in values.items() if one is not None} if isinstance(values, dict) else values


class StreamOptions(Body):
    include_usage: bool = False


class ChatRequest(Body):
    model: str = ""
    messages: Messages
    max_tokens: Annotated[int, Field(gt=0)] | None = None
    max_completion_tokens: Annotated[int, Field(gt=0)] | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    seed: int | None = None
    n: Annotated[int, Field(gt=0, le=MOST_CHOICES)] = 1
    stop: Stops = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    task: str | None = None
    shots: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _is_supported(self) -> "ChatRequest":
        for name, idle in UNSUPPORTED.items():
            if (self.model_extra or {}).get(name, idle) != idle:
                raise ValueError(f"{name} is not supported")
        return self


class ScoreRequest(Body):
    prompt: str | Messages
    responses: Annotated[list[str], Field(min_length=1, max_length=limits.RESPONSES)]
