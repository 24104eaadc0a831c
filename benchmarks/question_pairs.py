"""Pairs served by the semantic cache, beside a plain threshold on the same model. Takes further TSV files."""

import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer

from benchmarks.measure import ROOT
from tests.support.questions import pairs_in, served
from text_cache import ResponseCache
from text_cache.responses.cache import DEFAULT_MODEL

PLAIN_THRESHOLD = 0.9

if __name__ == "__main__":
    responses, model = ResponseCache("memory://", semantic=True), SentenceTransformer(DEFAULT_MODEL)
    for file in [*sorted(ROOT.glob("tests/data/*.tsv")), *map(Path, sys.argv[1:])]:
        for same in (True, False):
            if pairs := pairs_in(file, same):
                ones, others = (
                    model.encode(list(side), normalize_embeddings=True) for side in zip(*pairs, strict=True)
                )
                plain = int(((ones * others).sum(1) >= PLAIN_THRESHOLD).sum())
                title = f"{file.name}, {len(pairs)} {'same' if same else 'different'}"
                print(f"{title:<45} plain {plain:>4}  ours {len(served(responses, pairs)):>4}")
