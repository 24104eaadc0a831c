"""Giving each `predict` call a predictor to itself, without waiting for other calls."""

from typing import Any

from cache_core.forks import ForkSafeRLock
from yoloe_cache.adapter.predictor import Call, Predictor
from yoloe_cache.upstream import YOLOE, predictors

_choosing = ForkSafeRLock()  # Never held while a frame is computed.


def start(model: YOLOE, call: Call, source: Any, stream: bool, settings: dict[str, Any]) -> Any:
    """Use the model's predictor if it is free, and otherwise a clone that shares its network."""
    with _choosing:
        own = model.predictor if isinstance(model.predictor, Predictor) else None
        is_tracking = settings.get("mode") == "track"
        # A predictor with tracks is kept free for the next `track(persist=True)`.
        needs_clone = own is not None and (own.is_busy or (hasattr(own, "trackers") and not is_tracking))
        chosen = predictors.clone(own) if needs_clone else own
        predictor, frames = predictors.prepare(model, chosen, source, stream, **settings)
        if is_tracking or not needs_clone or predictor is not chosen:
            model.predictor = predictor
        results = predictor.serve(call, frames)
    return results if stream else list(results)
