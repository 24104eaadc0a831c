"""The text encoder in an export's folder: which one it is and, if asked for, all that runs it."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cache_core import make_key
from cache_core.digests import Digests
from cache_core.files import replacing
from yoloe_cache.encoder.encoders import Encoder
from yoloe_cache.encoder.tokens import MERGES_FILE, installed_merges
from yoloe_cache.encoder.tower import TextTower
from yoloe_cache.messages import DamagedExportError, later_format, quoted

FORMAT_VERSION = 1
RECORD = "encoder.json"
FILES = WEIGHTS, MERGES = "encoder/weights.safetensors", f"encoder/{MERGES_FILE}"


@dataclass(frozen=True)
class ExportedEncoder:
    folder: Path
    digest: str | None  # Of the original encoder. None if the exporting machine didn't know it.
    files: dict[str, str]  # The SHA-256 of each. Empty for an export without the encoder.

    @classmethod
    def write(cls, folder: Path, digest: str | None, tower: TextTower | None, digests: Digests) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        files = {}
        if tower:
            (folder / WEIGHTS).parent.mkdir(exist_ok=True)
            tower.save(folder / WEIGHTS)
            shutil.copyfile(installed_merges(), folder / MERGES)
            shutil.copymode(folder / MERGES, folder / WEIGHTS)  # safetensors lets only the owner read.
            files = {name: digests.of_file(folder / name) for name in FILES}
        checksum = cls(folder, digest, files)._checksum()
        record = {"format": FORMAT_VERSION, "digest": digest, "files": files, "checksum": checksum}
        with replacing(folder / RECORD) as draft:
            draft.write_text(json.dumps(record, indent=1))

    @classmethod
    def read(cls, folder: Path, digests: Digests) -> Self:
        try:
            record = json.loads((folder / RECORD).read_bytes())
            version = record["format"]
            if version == FORMAT_VERSION:
                exported = cls(folder, record["digest"], record["files"])
                if exported._checksum() != record["checksum"]:
                    raise ValueError("wrong checksum")
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise DamagedExportError(folder / RECORD) from error
        if version != FORMAT_VERSION:
            raise ValueError(f"{folder / RECORD} {later_format(version, FORMAT_VERSION)}")
        exported._verify(digests)
        return exported

    @property
    def merges(self) -> Path | None:
        return self.folder / MERGES if self.files else None

    def load(self, digests: Digests) -> Encoder:
        self._verify(digests)  # Again, since the first new name may come days after the folder was opened.
        return Encoder(TextTower.load(self.folder / WEIGHTS), self.merges)

    def lacks(self, unseen: Sequence[str]) -> FileNotFoundError:
        return FileNotFoundError(
            f"The cache doesn't have {quoted(list(unseen))}, and {self.folder} has no text encoder. Export "
            "the model again with --with-encoder, or give the classes as an NPZ file from yoloe-cache embed."
        )

    def _verify(self, digests: Digests) -> None:
        """Refuse edited files, whose vectors would be cached under the original encoder's digest."""
        for name in FILES if self.files else ():
            path = self.folder / name
            if not path.is_file() or digests.of_file(path) != self.files.get(name):
                raise DamagedExportError(path)

    def _checksum(self) -> str:
        """Tie the digest to the files, so that neither is edited alone."""
        return make_key(json.dumps([self.digest, self.files], sort_keys=True))
