"""A labelling job: sources in, and each format's files out."""

from collections.abc import Generator, Iterable, Sequence
from contextlib import ExitStack
from itertools import groupby

from yoloe_cache.labelling.detections import Labelled
from yoloe_cache.labelling.frames import Fault
from yoloe_cache.labelling.records import Record
from yoloe_cache.labelling.writers.base import Writer


def write(
    outcomes: Iterable[Labelled | Fault], writers: Sequence[Writer]
) -> Generator[Record | Fault, None, None]:
    """Yields each frame's record once its files are written."""
    records: list[Record] = []
    for source, frames in groupby(
        outcomes, lambda one: one.source if isinstance(one, Fault) else one.frame.source
    ):
        with ExitStack() as stack:
            functions = [stack.enter_context(writer.source(source)) for writer in writers]
            for outcome in frames:
                if isinstance(outcome, Fault):
                    yield outcome
                    continue
                for function in functions:
                    function(outcome)
                records.append(outcome.record)
                yield outcome.record
    for writer in writers:
        writer.finish(records)
