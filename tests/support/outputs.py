"""For tests that call a format's writer themselves."""

from contextlib import contextmanager
from pathlib import Path

from yoloe_cache.labelling.folder import OutputFolder
from yoloe_cache.labelling.journal import Journal


@contextmanager
def output_folder(path="out"):
    with Journal(Path(path)) as journal:
        yield OutputFolder(journal)
