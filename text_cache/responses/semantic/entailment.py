"""Asks a small NLI model whether two questions entail each other."""

from typing import NamedTuple

from sentence_transformers import CrossEncoder

from text_cache.responses.semantic.models import Model

NLI_MODEL = "cross-encoder/nli-deberta-v3-xsmall"


class Agreement(NamedTuple):
    """Each probability comes from the worse of the pair's two directions."""

    entailment: float
    contradiction: float


class EntailmentModel(Model):
    def __init__(self, name: str) -> None:
        self._model = CrossEncoder(name)
        labels = self._model.config.label2id
        self._entailment, self._contradiction = labels["entailment"], labels["contradiction"]
        super().__init__(name, self._model.tokenizer)

    def agreement(self, one: str, other: str) -> Agreement | None:
        """Score the pair in both directions, or return None if the model would cut it short."""
        # Capitals and the last mark sway the model, and people type them as they like.
        one, other = (text.lower().strip(" ,.?!") + "?" for text in (one, other))
        with self._lock:
            if (
                len(self._tokenizer(one, other, verbose=False)["input_ids"])
                > self._tokenizer.model_max_length
            ):
                return None
            odds = self._model.predict(
                [(one, other), (other, one)], apply_softmax=True, show_progress_bar=False
            )
        return Agreement(float(odds[:, self._entailment].min()), float(odds[:, self._contradiction].max()))
