"""Lets a wrapper go where a transformers model goes, such as into `pipeline`."""

from typing import Any

from transformers import AutoModelForCausalLM, PreTrainedConfig

from text_cache.local.transformers import upstream

# These return the model, and `lm = lm.eval()` must not drop the cache.
_CHAINED = frozenset(
    {"to", "cpu", "cuda", "float", "double", "half", "bfloat16", "eval", "train", "requires_grad_"}
)
_SETTINGS = frozenset({"config", "generation_config"})


class ModelWrapper:
    """Passes on to the model whatever the wrapper itself lacks."""

    model: upstream.Model

    def __init_subclass__(cls) -> None:
        # A pipeline logs that a model is "not supported" unless its class is registered, under any config.
        config = type(f"{cls.__name__}Config", (PreTrainedConfig,), {"__module__": __name__})
        AutoModelForCausalLM.register(config, cls)

    def __call__(self, *args: Any, **options: Any) -> Any:
        """Run a plain forward pass. It is uncached, because it returns logits for every token."""
        return self.model(*args, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):  # Copying and unpickling ask before there is a model.
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        attribute = getattr(self.model, name)
        if name not in _CHAINED:
            return attribute

        def chained(*args: Any, **options: Any) -> ModelWrapper:
            attribute(*args, **options)
            return self

        return chained

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            setattr(self.model, name, value)
        else:
            super().__setattr__(name, value)
