"""The application before a local model."""

from cache_core.serving import Access, Guard
from text_cache.local.chat import ChatModel
from text_cache.local.usage import OnUsage
from text_cache.server.app import Replays, local_app
from text_cache.server.transport import ModelTransport


def model_app(
    model: ChatModel,
    access: Access,
    replays: Replays | None = None,
    *,
    max_queue: int,
    share_between_keys: bool = False,
    on_usage: OnUsage | None = None,
) -> Guard:
    """Serve the model behind OpenAI's API. Whole answers are replayed only if `replays` is given."""
    model.reuse_shared_texts()
    transport = ModelTransport(model, max_queue, on_usage)
    return local_app(transport, model.cache, access, replays, share_between_keys)
