"""`text-cache serve`."""

import signal
import socket
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from cache_core import Budget
from cache_core.budget import MB
from cache_core.console import cache_option, size_option
from text_cache.cli.durations import duration
from text_cache.responses.cache import ResponseCache

if TYPE_CHECKING:
    from starlette.types import ASGIApp

TOKEN_VARIABLE = "TEXT_CACHE_TOKEN"
DEFAULT_MAX_BODY = 64 * MB
SHUTDOWN_SECONDS = 25  # Kubernetes kills a process after 30.
KEEP_ALIVE_SECONDS = 75  # Longer than clients' and load balancers', so that they close first.
OPEN_FILES = 10_240  # The most that macOS allows.


@click.command()
@click.option("--upstream", metavar="URL", required=True, help="Each request's path is appended to this.")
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
    "--token", envvar=TOKEN_VARIABLE, show_envvar=True, help="Clients must send this as x-cache-token."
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
    upstream: str,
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
    """Run a caching proxy before OpenAI, Anthropic, vLLM or Ollama.

    \b
      text-cache serve --upstream https://api.openai.com
      export OPENAI_BASE_URL=http://127.0.0.1:8080/v1
    """
    from text_cache.server.proxy import checked_upstream, proxy_app

    if share_between_keys and not token:
        raise click.UsageError(
            f"With --share-between-keys any key would get stored answers, so set --token or {TOKEN_VARIABLE}."
        )
    if token is not None and not (
        token and token.isascii() and token.isprintable() and token == token.strip()
    ):
        raise click.UsageError(
            "A token is ASCII text with no space at its ends, since it is sent in a header."
        )
    url = checked_upstream(upstream)
    with _listening(host, port) as listener:
        store_if = _is_unsampled if only_temperature_0 else None
        responses = ResponseCache(cache, budget=Budget(disk=max_size), store_if=store_if, **settings)
        app = proxy_app(
            responses,
            url,
            max_body=DEFAULT_MAX_BODY if max_body is None else max_body,
            token=token,
            share_between_keys=share_between_keys,
            breakpoints=breakpoints,
        )
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        _run(app, listener, f"Listening on {address}, in place of {url}. Ctrl+C stops.")


def _is_unsampled(request: dict[str, Any], response: Any) -> bool:
    is_embeddings = isinstance(response, dict) and "data" in response
    return is_embeddings or request.get("temperature") == 0


def _listening(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise OSError(
            f"Can't listen on {host}:{port}. {error.strerror}. Try another --host or --port."
        ) from error
    # Connections inherit this. Without it, each answer's body waits 40 ms behind its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _run(app: "ASGIApp", listener: socket.socket, greeting: str) -> None:
    import uvicorn

    allow_many_connections()
    config = uvicorn.Config(
        app,
        ws="none",
        lifespan="on",
        log_config=None,
        access_log=False,  # A query may hold a key.
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, which would turn a clean exit into a failure.
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: setattr(server, "should_exit", True))
    click.echo(greeting, err=True)
    server.run([listener])


def allow_many_connections() -> None:
    """Raise the limit of open files, which is 1,024, or 256 on macOS. Each stream takes two."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):
            if 0 <= soft < OPEN_FILES:
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (OPEN_FILES if hard < 0 else min(OPEN_FILES, hard), hard)
                )
