"""Giving each `predict` call a predictor to itself, without waiting for other calls."""

from collections.abc import Iterator
from typing import Any

from cache_core.forks import ForkSafeRLock
from yoloe_cache import upstream
from yoloe_cache.predict.predictor import Call, Predictor

_choosing = ForkSafeRLock()  # Never held while a frame is computed.


def start(model: upstream.YOLOE, call: Call, source: Any, stream: bool, settings: dict[str, Any]) -> Any:
    """Use the model's predictor if it is free, and otherwise a twin."""
    with _choosing:
        own = model.predictor if isinstance(model.predictor, Predictor) else None
        is_tracking = settings.get("mode") == "track"
        # A predictor with tracks is kept free for the next `track(persist=True)`.
        needs_twin = own is not None and (
            own.is_busy or upstream.is_streaming(own) or (hasattr(own, "trackers") and not is_tracking)
        )
        chosen = upstream.twin_of(own) if needs_twin else own
        predictor, results = upstream.start_prediction(
            model, chosen, source, stream, prompts=call, **settings
        )
        if is_tracking or not needs_twin or predictor is not chosen:
            model.predictor = predictor
        predictor.is_busy = True
    results = _then_freed(predictor, results)
    next(results)
    return results if stream else list(results)


def _then_freed(predictor: Predictor, results: Iterator[Any]) -> Iterator[Any]:
    try:
        yield None  # A generator that has started runs its `finally` even if it is dropped unread.
        yield from results
    finally:
        predictor.call = Call()
        predictor.is_busy = False
