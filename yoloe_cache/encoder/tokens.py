"""CLIP's tokenizer, with the ids that open_clip or transformers gives, and without importing them."""

import gzip
import html
import unicodedata
import warnings
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from cache_core.installs import needing_full_install
from yoloe_cache.families import OWL_ENCODER
from yoloe_cache.messages import quoted

CONTEXT_LENGTH = 77
MERGES_FILE = "bpe_simple_vocab_16e6.txt.gz"
START, END = 49406, 49407

_WORD = r"'s|'t|'re|'ve|'m|'ll|'d|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class Dialect(NamedTuple):
    """How a model's makers prepare a text for CLIP's vocabulary."""

    special: dict[str, int]
    context_length: int


OPEN_CLIP = "open_clip"
DIALECTS = {
    OPEN_CLIP: Dialect({"<start_of_text>": START, "<end_of_text>": END}, CONTEXT_LENGTH),
    OWL_ENCODER: Dialect({"<|startoftext|>": START, "<|endoftext|>": END, "!": 0}, 16),  # It pads with "!".
}


class Tokenizer:
    def __init__(self, merges: Path, dialect: str) -> None:
        # Here, because a process whose names are all cached needs neither.
        import regex
        import tiktoken

        self._is_open_clip, self._special = dialect == OPEN_CLIP, DIALECTS[dialect].special
        special = "|".join(map(regex.escape, self._special))
        self._parts = regex.compile(f"({special})").split
        self._words = regex.compile(f"{special}|{_WORD}", regex.I if self._is_open_clip else 0).findall
        # tiktoken ranks a pair by its joined bytes rather than by its two parts. That is the same wherever
        # each token is its own encoding, as all of CLIP's are.
        self._bpe = tiktoken.Encoding(
            "clip", pat_str="[^ ]+ ", mergeable_ranks=_ranks(merges), special_tokens={}
        )

    def encode(self, text: str) -> list[int]:
        if self._is_open_clip:
            import ftfy

            parts = [" ".join(html.unescape(html.unescape(ftfy.fix_text(text))).split()).lower()]
        else:  # transformers repairs nothing, lowers each letter alone, and finds special tokens anywhere.
            parts = self._parts("".join(map(str.lower, unicodedata.normalize("NFC", text))))
        tokens = []
        for word in chain.from_iterable(map(self._words, parts)):
            tokens += (
                [self._special[word]] if word in self._special else self._bpe.encode_ordinary(word + " ")
            )
        return tokens

    def padded(self, names: Sequence[str]) -> list[list[int]]:
        rows = (self._framed(name, CONTEXT_LENGTH) for name in names)
        return [row + [0] * (CONTEXT_LENGTH - len(row)) for row in rows]

    def unpadded(self, names: Sequence[str], context_length: int) -> list[list[int]]:
        """Return each name's tokens up to the first end token, which is where CLIP reads its result."""
        rows = (self._framed(name, context_length) for name in names)
        return [row[: row.index(END) + 1] for row in rows]

    def _framed(self, name: str, context_length: int) -> list[int]:
        return [START, *self.encode(name)[: context_length - 2], END]


def _ranks(merges: Path) -> dict[bytes, int]:
    """Each token's id. A space, which no word holds, stands for CLIP's end-of-word mark."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]  # The file spells these from U+0100 on.
    tokens = [bytes([byte]) + mark for mark in (b"", b" ") for byte in visible + hidden]
    with gzip.open(merges, "rt", encoding="utf-8") as file:
        pairs = "".join(islice(file, 1, 1 + START - len(tokens)))
    spelled = pairs.replace(" ", "").replace("</w>", " ").replace("\n", "\xc0\xc0")  # Never in UTF-8.
    for code, byte in enumerate(hidden, 256):
        spelled = spelled.replace(chr(code), chr(byte))
    tokens += spelled.encode("latin-1").split(b"\xc0\xc0")[:-1]
    return dict(zip(tokens, range(START), strict=True))


def installed_merges() -> Path:
    """Find open_clip's vocabulary file without importing the package, which takes seconds."""
    with needing_full_install("Encoding a class name"):
        package = find_spec("open_clip")
        if package is None or package.origin is None:
            raise ModuleNotFoundError(name="open_clip")
    return Path(package.origin).with_name(MERGES_FILE)


@cache
def tokenizer(merges: Path | None, dialect: str = OPEN_CLIP) -> Tokenizer:
    return Tokenizer(merges or installed_merges(), dialect)


@lru_cache(4096)
def _token_count(name: str, merges: Path | None, dialect: str) -> int:
    return len(tokenizer(merges, dialect).encode(name))


def warn_of_overlong(names: Sequence[str], merges: Path | None = None, dialect: str = OPEN_CLIP) -> None:
    room = DIALECTS[dialect].context_length - 2
    # A token is at least a byte, so short names don't load the tokenizer.
    suspects = [name for name in names if len(name.encode(errors="replace")) > room]
    if not suspects or not (merges or find_spec("open_clip")):  # A cached name must work without either.
        return
    if overlong := [name for name in suspects if _token_count(name, merges, dialect) > room]:
        warnings.warn(
            f"{quoted(overlong)}: too long for the text encoder, which reads {room + 2} tokens and "
            "ignores the rest.",
            stacklevel=4,
        )
