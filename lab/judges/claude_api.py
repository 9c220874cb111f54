"""Asks Claude for answers in a fixed JSON shape, through the anthropic SDK."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from lab.errors import InputError, first_line, import_extra

REFUSED = "the judge refused"
_REASON_BY_STOP = {"refusal": REFUSED, "max_tokens": "the judge's answer was cut off"}
# The SDK waits longer before each retry, which outlasts a brief rate limit.
_MAX_RETRIES = 6
# This leaves room for a whole trait file, also from a model that thinks first.
_MAX_TOKENS_OF_SINGLE_ANSWER = 8192

M = TypeVar("M", bound=BaseModel)
log = logging.getLogger(__name__)


class UnusableAnswer(Exception):
    """Claude refused, was cut off, or wrote something of another shape. The message says which."""


class ClaudeAPI:
    """One Claude model, and the client through which it is asked."""

    def __init__(self, model: str, client: Any = None) -> None:
        self.model = model
        self.sdk = import_extra("anthropic", "judge")
        if not client:
            client = self.sdk.Anthropic(max_retries=_MAX_RETRIES)
            if not (client.api_key or client.auth_token or client.credentials):
                raise InputError("the Claude judge needs a key: set ANTHROPIC_API_KEY")
        self.client = client

    def request(self, prompt: str, shape: type[BaseModel], max_tokens: int) -> dict[str, Any]:
        """Build the parameters of a request whose answer must be JSON of this shape."""
        return {
            "model": self.model,
            "max_tokens": max_tokens,
            "messages": [{"role": "user", "content": prompt}],
            "output_config": {"format": {"type": "json_schema", "schema": self.sdk.transform_schema(shape)}},
        }

    def ask_once(self, prompt: str, shape: type[M]) -> M:
        """Make one paid request, which no cache keeps."""
        log.warning("Sending 1 paid request to %s.", self.model)
        with self.errors_as_input_errors():
            message = self.client.messages.create(**self.request(prompt, shape, _MAX_TOKENS_OF_SINGLE_ANSWER))
        try:
            return parse_answer(message, shape)
        except UnusableAnswer as error:
            raise InputError(f"{self.model} wrote nothing usable: {error}") from None

    @contextmanager
    def errors_as_input_errors(self) -> Iterator[None]:
        try:
            yield
        except self.sdk.AnthropicError as error:
            raise InputError(f"{self.model} cannot be asked: {first_line(error)}") from None


def parse_answer(message: Any, shape: type[M]) -> M:
    """Read the JSON in Claude's message, or raise `UnusableAnswer`."""
    if message.stop_reason != "end_turn":
        raise UnusableAnswer(_REASON_BY_STOP.get(message.stop_reason, f"the judge stopped with {message.stop_reason}"))
    text = "".join(part.text for part in message.content if part.type == "text")
    try:
        return shape.model_validate_json(text)
    except ValidationError:
        raise UnusableAnswer("the judge's answer is unreadable") from None
