"""Every use of llama-cpp-python's private parts. A test fails when one of them moves."""

from collections.abc import Callable
from typing import Any, cast

from llama_cpp import Llama


class AdjustableLlama(Llama):
    """Lets a subclass change `context_params` after the model has loaded and before its context is built.

    `Llama` has no argument for some of them, and to build the context twice would lose its adapter.
    """

    def _adjust_context(self) -> None:
        raise NotImplementedError

    @property
    def _model(self) -> Any:
        return self._loaded_model

    @_model.setter
    def _model(self, model: Any) -> None:
        self._loaded_model = model
        self._adjust_context()


class CallView:
    """Stands in for a `Llama` during one call, with some of its attributes replaced.

    Streams and chat handlers run after the call has returned, and pass on no arguments of ours. They do keep
    the `Llama` that they were given, so this carries a salt to them with no state that other calls see.
    """

    def __init__(self, llama: Llama, **replaced: Any) -> None:
        vars(self).update(replaced, _viewed=llama)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._viewed)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._viewed, name, value)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.create_completion(*args, **options)


def complete(llama: Llama, generate: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Run the stock `create_completion` over `generate`, without its own cache of whole states."""
    inner: Any = CallView(llama, generate=generate, cache=None)
    outer: Any = CallView(llama, _create_completion=Llama._create_completion.__get__(inner))
    return Llama.create_completion(outer, *args, **options)


def architecture(llama: Llama) -> str | None:
    """Name the model's architecture, even before `Llama` has read its `metadata`."""
    return cast(str | None, llama._model.metadata().get("general.architecture"))


def keeps_all_logits(llama: Llama) -> bool:
    return bool(llama._logits_all)


def has_fresh_logits(llama: Llama) -> bool:
    """Tell whether the context's logits are those of its last token."""
    return not llama._requires_eval


def set_length(llama: Llama, length: int) -> None:
    """Say how many tokens the context holds, after its KV was changed from outside."""
    llama.n_tokens = length
    llama._requires_eval = True
