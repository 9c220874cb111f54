"""Generates replies through a run's log, so that a resumed run repeats only the call that was cut off."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from lab.runs.folder import RunFolder
from lab.runs.log import Log
from lab.runs.replies import LoggedReply, reply_fields

R = TypeVar("R", bound=LoggedReply)


class Generator(Protocol):
    """A model, as far as the log needs to know it."""

    def generate(self, prompts: Any, max_new_tokens: int, temperature: Any, seed: Any, edits: Any) -> Sequence[Any]: ...


@dataclass(frozen=True)
class GenerationRequest:
    """One reply to generate."""

    prompt: Any
    edits: Sequence[Any] = ()
    temperature: float = 0.0
    seed: int = 0
    fields: Mapping[str, Any] = field(default_factory=dict)
    """What the log stores beside the reply."""


def generate_requests(model: Generator, requests: Sequence[GenerationRequest], max_new_tokens: int) -> Sequence[Any]:
    """Generate one reply for each request in a single call, without logging."""
    return model.generate(
        [request.prompt for request in requests],
        max_new_tokens,
        [request.temperature for request in requests],
        [request.seed for request in requests],
        [request.edits for request in requests],
    )


class LoggedGenerator(Generic[R]):
    """Takes replies from a run's log where it has them, and generates and logs the others."""

    def __init__(self, folder: RunFolder, record_type: type[R]) -> None:
        self.log = Log(folder, record_type)
        self._record_type = record_type

    def generate(
        self,
        model: Generator,
        requests: Sequence[GenerationRequest],
        ids_by_call: Iterable[Sequence[str]],
        max_new_tokens: int,
        *,
        annotate: Callable[[Sequence[GenerationRequest], Sequence[Any]], Sequence[Mapping[str, Any]]] | None = None,
        is_reusable: Callable[[R, GenerationRequest], bool] | None = None,
        refresh: Callable[[list[R]], list[R]] | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> list[R]:
        """Give one record for each request.

        If any reply of a call is missing, the whole call runs again, so that its batches are the same.

        Args:
            model: The model that generates.
            requests: The replies to generate.
            ids_by_call: The records' ids, in the order of the requests, with one list for each call of the model.
            max_new_tokens: The limit of each answer.
            annotate: Gets a call's requests and generations, and gives further fields for each record.
            is_reusable: Says whether a stored record answers a request. By default its id is enough.
            refresh: Updates a call's stored records before they are reused, for instance by judging them again.
            progress: Is told how many requests are done, and how many there are.
        """
        records: list[R] = []
        for ids in ids_by_call:
            if progress:
                progress(len(records), len(requests))
            call = requests[len(records) : len(records) + len(ids)]
            call_records = self.log.stored(ids)
            if call_records is None or (is_reusable and not all(map(is_reusable, call_records, call))):
                generations = generate_requests(model, call, max_new_tokens)
                annotations = annotate(call, generations) if annotate else [{}] * len(call)
                call_records = list(map(self._record, ids, call, generations, annotations))
                if is_reusable is None:
                    call_records = self._prefer_stored(call_records)
            elif refresh:
                call_records = refresh(call_records)
            self.log.replace(call_records)
            records += call_records
        if progress and requests:
            progress(len(records), len(requests))
        return records

    def _prefer_stored(self, new_records: list[R]) -> list[R]:
        """Keep the replies that a cut-off call had already logged, because another device can round them otherwise."""
        self.log.add(new_records)
        return self.log.stored([record.id for record in new_records]) or []

    def _record(self, id: str, request: GenerationRequest, generation: Any, annotation: Mapping[str, Any]) -> R:
        return self._record_type(**{**request.fields, **reply_fields(generation), **annotation, "id": id})
