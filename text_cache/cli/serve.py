"""`text-cache serve`."""

import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, fields
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cache_core import Budget
from cache_core.budget import MB
from cache_core.console import cache_option, option_group, size_option
from cache_core.digests import Digests
from cache_core.stores.locations import resolve_location
from text_cache.cli.durations import duration
from text_cache.local.chat import is_gguf
from text_cache.responses.cache import ResponseCache

if TYPE_CHECKING:
    from cache_core.serving import Access, Guard
    from text_cache.local.usage import Usage

TOKEN_VARIABLE = "TEXT_CACHE_TOKEN"
DEFAULT_MAX_BODY = 64 * MB


@dataclass(frozen=True)
class LocalOptions:
    model: str | None
    device: str | None
    dtype: str | None
    context: int | None
    hot_budget: int | None
    disk_budget: int | None
    max_queue: int
    replay: bool
    explain: bool
    llama_server: str | None
    llama_options: tuple[str, ...]


@click.command()
@click.option("--upstream", metavar="URL", help="Each request's path is appended to this.")
@option_group(
    "local",
    LocalOptions,
    click.option("--model", metavar="NAME", help="Or serve a GGUF file, a Hugging Face name or a folder."),
    click.option("--device", help="cpu, cuda, cuda:1, mps... [default: a GPU if there is one]"),
    click.option(
        "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="For a transformers model."
    ),
    click.option("--context", type=click.IntRange(1), help="The most tokens of a prompt and its answer."),
    size_option("--hot-budget", "Memory for the model's KV."),
    size_option(
        "--disk-budget", "Disk space for KV; the folder remembers it. [default: 8GB, or 4GB on Redis]"
    ),
    click.option(
        "--max-queue",
        type=click.IntRange(0),
        default=32,
        show_default=True,
        help="Requests that may wait for the model. More get a 429.",
    ),
    click.option("--replay", is_flag=True, help="Also store the model's whole answers, as the proxy does."),
    click.option("--explain", is_flag=True, help="Log where each prompt left a stored one. Shows prompts."),
    click.option("--llama-server", metavar="PATH", help="What runs a GGUF file. [default: on the PATH]"),
    click.argument("llama_options", nargs=-1, metavar="[-- LLAMA-SERVER'S OPTIONS]"),
)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8080, show_default=True, help="0 for any.")
@cache_option
@click.option("--semantic", is_flag=True, help="Also serve questions that mean the same. Approximate.")
@click.option(
    "--ttl", type=duration, default="1d", metavar="TIME", help="Answers' life; 0 for no limit. [default: 1d]"
)
@click.option("--only-temperature-0", is_flag=True, help="Store no answer that was sampled.")
@click.option("--offline", is_flag=True, help="Only replay. A miss is an error that says what differs.")
@click.option("--keep-refusals", is_flag=True, help="Also store refused and filtered answers, for tests.")
@click.option("--ending", "endings", multiple=True, metavar="NAME", help="One more good finish reason.")
@click.option(
    "--ignore-header", "ignored_headers", multiple=True, metavar="NAME", help="Leave it out of the key."
)
@click.option("--share-between-keys", is_flag=True, help="Let all API keys share entries. Needs --token.")
@click.option(
    "--token",
    envvar=TOKEN_VARIABLE,
    show_envvar=True,
    help="Clients must send this as x-cache-token, or to a local model as their API key.",
)
@click.option(
    "--breakpoints/--no-breakpoints",
    default=None,
    help="Mark prompts for the provider's own cache. [default: for Anthropic's API and OpenAI's hosts]",
)
@click.option(
    "--excerpt",
    type=click.IntRange(0),
    default=200,
    show_default=True,
    help="Characters that are stored of each text of a request.",
)
@size_option("--max-body", "The largest request. [default: 64MB]")
@size_option("--max-size", "Space for responses; the store remembers it.")
def serve(
    upstream: str | None,
    local: LocalOptions,
    host: str,
    port: int,
    cache: str | None,
    only_temperature_0: bool,
    share_between_keys: bool,
    token: str | None,
    breakpoints: bool | None,
    max_body: int | None,
    max_size: int | None,
    **settings: Any,
) -> None:
    """Run a caching proxy before a provider, or serve a local model.

    \b
      text-cache serve --upstream https://api.openai.com
      text-cache serve --model model.gguf
      text-cache serve --model model.gguf --context 32768 -- --mmproj mmproj.gguf
      export OPENAI_BASE_URL=http://127.0.0.1:8080/v1
    """
    from cache_core import serving
    from text_cache.server.proxy import checked_upstream, proxy_app

    if bool(upstream) == bool(local.model):
        raise click.UsageError("Give either --upstream URL or --model NAME.")
    if (local.llama_server or local.llama_options) and not is_gguf(local.model or ""):
        raise click.UsageError("--llama-server and the options after -- need a GGUF file as --model.")
    if upstream:
        _refuse_given((field.name for field in fields(local)), "needs --model")
    else:
        _refuse_given(["breakpoints"], "needs --upstream")
        if not local.replay:
            _refuse_given(
                [*settings, "only_temperature_0", "max_size"], "is for whole answers, so add --replay"
            )
    if share_between_keys and not token:
        raise click.UsageError(
            f"With --share-between-keys any key would get stored answers, so set --token or {TOKEN_VARIABLE}."
        )
    access = serving.Access(host, DEFAULT_MAX_BODY if max_body is None else max_body, token)
    url = checked_upstream(upstream) if upstream else None

    def open_responses() -> ResponseCache:
        store_if = _is_unsampled if only_temperature_0 else None
        return ResponseCache(cache, budget=Budget(disk=max_size), store_if=store_if, **settings)

    with serving.listen(host, port) as listener, ExitStack() as stack:
        if url:
            app = proxy_app(
                open_responses(), url, access, share_between_keys=share_between_keys, breakpoints=breakpoints
            )
        else:
            responses = open_responses() if local.replay else None
            if program := _llama_server_for(local):
                starting = _llama_app(program, local, cache, responses, access, share_between_keys)
                app = stack.enter_context(starting)
            else:
                app = _model_app(local, cache, responses, access, share_between_keys)
        role = f"in place of {url}" if url else f"with {local.model}"
        greeting = f"Listening on {serving.address_of(listener, host)}, {role}. Ctrl+C stops."
        serving.run(app, listener, greeting)


def _refuse_given(names: Iterable[str], reason: str) -> None:
    context = click.get_current_context()
    given = {name for name in names if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    for option in context.command.params:
        # Some versions of click count an argument with no values as given.
        if option.name in given and context.params.get(option.name) != ():
            raise click.UsageError(f"{option.opts[0]} {reason}.")


def _llama_server_for(local: LocalOptions) -> str | None:
    from text_cache.server.llama.process import find_llama_server

    if not is_gguf(local.model or ""):
        return None
    program = shutil.which(local.llama_server) if local.llama_server else find_llama_server()
    if not program:
        missing = f"There is no program {local.llama_server or 'llama-server on the PATH'}"
        if local.llama_server or local.llama_options or not find_spec("llama_cpp"):
            raise ValueError(f"{missing}. Install llama.cpp, as docs/serving.md says.")
        click.echo(f"Warning: {missing}, so only plain chat is served. See docs/serving.md.", err=True)
    return program


@contextmanager
def _llama_app(
    program: str,
    local: LocalOptions,
    cache: str | None,
    responses: ResponseCache | None,
    access: "Access",
    share_between_keys: bool,
) -> Iterator["Guard"]:
    from text_cache.server.app import Replays, local_app
    from text_cache.server.llama.process import LlamaServer, device_options
    from text_cache.server.llama.reuse import Reuse
    from text_cache.server.llama.transport import LlamaTransport

    options = [*device_options(local.device, local.dtype), *local.llama_options]
    with closing(LlamaServer(program, str(local.model), local.context, options)) as server:
        reuse = Reuse(server, resolve_location(cache), Budget(local.hot_budget, local.disk_budget))
        transport = LlamaTransport(reuse, local.max_queue, local.explain, _log_usage)
        replays = Replays(responses, reuse.fingerprint) if responses else None
        yield local_app(transport, reuse.cache, access, replays, share_between_keys)


def _model_app(
    local: LocalOptions,
    cache: str | None,
    responses: ResponseCache | None,
    access: "Access",
    share_between_keys: bool,
) -> "Guard":
    from text_cache.local.chat import load_chat_model
    from text_cache.server.app import Replays
    from text_cache.server.identity import model_identity
    from text_cache.server.local import model_app

    name, location = str(local.model), resolve_location(cache)
    model = load_chat_model(
        name,
        cache=location,
        budget=Budget(local.hot_budget, local.disk_budget),
        device=local.device,
        dtype=local.dtype,
        context=local.context,
    )
    replays = None
    if responses:
        replays = Replays(responses, model_identity(name, Digests(location), local.dtype, model.context))
    on_usage = _log_usage if local.explain else None
    return model_app(
        model,
        access,
        replays,
        max_queue=local.max_queue,
        share_between_keys=share_between_keys,
        on_usage=on_usage,
    )


def _log_usage(usage: "Usage", seconds_saved: float = 0) -> None:
    reused = (
        f"Reused {usage.cached_tokens:,} of {usage.cached_tokens + usage.computed_tokens:,} prompt tokens"
    )
    reused += f", which saved about {seconds_saved:.2f} s." if seconds_saved else "."
    click.echo(f"{reused} {usage.divergence}" if usage.divergence else reused, err=True)


def _is_unsampled(request: dict[str, Any], response: Any) -> bool:
    is_embeddings = isinstance(response, dict) and "data" in response
    return is_embeddings or request.get("temperature") == 0
