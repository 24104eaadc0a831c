"""`generate`, `chat` and `warm`."""

import json
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from cache_core import Budget
from cache_core.console import ModelCommand, json_option, one_line, print_result, printable
from cache_core.stores.locations import resolve_location
from text_cache.cli.assistant import Answer
from text_cache.cli.durations import duration
from text_cache.cli.options import (
    ModelOptions,
    document_option,
    model_options,
    read_choice,
    read_documents,
    read_schema,
    schema_option,
)
from text_cache.local.chat import SHARED_SALT, is_gguf
from text_cache.local.storage import DAY
from text_cache.local.transformers.documents import DEFAULT_RECOMPUTE
from text_cache.local.usage import Usage

# Stands for no limit. Having none would leave the expiry of what is already stored as it is.
CENTURY = 36_525 * DAY

length_option = click.option("--max-new-tokens", type=click.IntRange(1), default=128, show_default=True)
temperature_option = click.option(
    "--temperature", type=click.FloatRange(0, 100), default=0.0, help="Above 0, tokens are sampled."
)


@click.command(cls=ModelCommand)
@click.argument("prompt")
@model_options
@schema_option
@click.option("--use", metavar="A,B", multiple=True, help="The schema's modules that this prompt has.")
@click.option(
    "--slot", "slots", metavar="NAME=VALUE", multiple=True, help="Fills a slot. Repeat it for more."
)
@document_option
@click.option(
    "--recompute",
    type=click.FloatRange(0, 1),
    default=DEFAULT_RECOMPUTE,
    show_default=True,
    help="The share of the documents' or modules' tokens to compute again. Below 1, answers are approximate.",
)
@length_option
@temperature_option
@json_option
def generate(
    prompt: str,
    options: ModelOptions,
    schema: Path | None,
    use: tuple[str, ...],
    slots: tuple[str, ...],
    documents: tuple[Path, ...],
    recompute: float,
    as_json: bool,
    **decoding: Any,
) -> None:
    """Answer one prompt. With - for a prompt, it is read from stdin."""
    prompt = sys.stdin.read() if prompt == "-" else prompt
    if not prompt.strip():
        raise ValueError("The prompt is empty. Give some text.")
    decoding["show"] = _hide if as_json else _show
    texts = read_documents(documents, schema)
    has_share = click.get_current_context().get_parameter_source("recompute") != ParameterSource.DEFAULT
    if has_share and not (texts or schema):
        raise click.UsageError("--recompute needs a --document or a --schema.")
    if not schema and (use or slots):
        raise click.UsageError("--use and --slot need a --schema.")
    if schema:
        names, values = read_choice(loaded := read_schema(schema, options), use, slots)
        assistant = options.load_for_parts()
        from text_cache.cli.assembled import answer_from, lm_of

        modules = lm_of(assistant).modules(loaded, recompute)
        answer = answer_from(assistant, modules, modules.prompt(prompt, names, values), **decoding)
    elif texts:
        assistant = options.load_for_parts()
        from text_cache.cli.assembled import answer_from, lm_of

        source = lm_of(assistant).documents(assistant.system or "", recompute=recompute)
        answer = answer_from(assistant, source, source.prompt(prompt, texts), **decoding)
    else:
        answer = options.load().answer([{"role": "user", "content": prompt}], **decoding)
    _finish(answer, as_json)


@click.command(cls=ModelCommand)
@model_options
@length_option
@temperature_option
@json_option
def chat(options: ModelOptions, as_json: bool, **decoding: Any) -> None:
    """Talk, a line for each turn. Only the new turn is computed. Ctrl-D ends it."""
    assistant = options.load()
    history: list[dict[str, str]] = []
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if not line.strip():
            continue
        asked = [*history, {"role": "user", "content": line.strip()}]
        try:
            answer = assistant.answer(asked, show=_hide if as_json else _show, **decoding)
        except ValueError as error:
            if not sys.stdin.isatty():
                raise
            click.echo(f"Error: {one_line(error)}", err=True)  # The conversation so far is kept.
            continue
        _finish(answer, as_json)
        history = [*asked, {"role": "assistant", "content": answer.text}]


@click.command(cls=ModelCommand)
@model_options
@schema_option
@document_option
@click.option("--share", is_flag=True, help="Store the system text for all callers of `serve --model`.")
@click.option(
    "--ttl",
    type=duration,
    default="1d",
    metavar="TIME",
    help="Keep it at least this long; 0 for no limit. [default: 1d]",
)
@json_option
@click.argument("llama_options", nargs=-1, metavar="[-- LLAMA-SERVER'S OPTIONS]")
def warm(
    options: ModelOptions,
    schema: Path | None,
    documents: tuple[Path, ...],
    share: bool,
    ttl: float,
    as_json: bool,
    llama_options: tuple[str, ...],
) -> None:
    """Compute and store a system text, modules or documents, so that even the first question hits."""
    from text_cache.server.llama.process import find_llama_server

    if share:
        if options.salt is not None or schema or documents:
            raise click.UsageError("--share is for a system text, with no --salt, --document or --schema.")
        options = replace(options, salt=SHARED_SALT)
    program = find_llama_server() if share and is_gguf(options.model) else None
    if llama_options and not program:
        raise click.UsageError("Options after -- need --share, a GGUF file and llama-server on the PATH.")
    ttl = ttl or CENTURY
    if texts := read_documents(documents, schema):
        assistant = options.load_for_parts(ttl)
        from text_cache.cli.assembled import lm_of

        source = lm_of(assistant).documents(assistant.system or "")
        done = assistant.warm(lambda: source.warm(texts, options.salt))
    elif schema:
        loaded, assistant = read_schema(schema, options), options.load_for_parts(ttl)
        from text_cache.cli.assembled import lm_of

        done = assistant.warm(lambda: lm_of(assistant).modules(loaded).warm(options.salt))
    elif options.system_file is None and not (options.system or "").strip():
        raise click.UsageError(
            "Give the text to store with --system or --system-file, a --document or a --schema."
        )
    elif (system := options.system_text()) is None:
        raise ValueError(f"{options.system_file} is empty.")
    elif program:
        done = _warm_llama_server(program, options, llama_options, system, ttl)
    else:
        done = replace(options, system=system, system_file=None).load(ttl).warm()
    line = f"{_share(done.usage)} in {done.first_token_seconds:.2f} s."
    print_result(json.dumps(_fields(done.usage)) if as_json else line)
    _explain(done.usage)


def _warm_llama_server(
    program: str, options: ModelOptions, llama_options: tuple[str, ...], system: str, ttl: float
) -> Answer:
    """`serve` runs a GGUF file there, and that KV is not `CachedLlama`'s."""
    from text_cache.server.llama.process import LlamaServer, device_options
    from text_cache.server.llama.reuse import Reuse

    passed = [*device_options(options.device, options.dtype), *llama_options]
    with closing(LlamaServer(program, options.model, options.context, passed)) as server:
        budget = Budget(options.hot_budget, options.disk_budget)
        reuse, start = Reuse(server, resolve_location(options.cache), budget, ttl), time.perf_counter()
        return Answer("", reuse.warm_shared(system), time.perf_counter() - start)


def _show(text: str) -> None:
    print_result(printable(text, keep="\n\t"), nl=False)


def _hide(text: str) -> None:
    pass


def _share(usage: Usage) -> str:
    cached, computed = usage.cached_tokens, usage.computed_tokens
    share = 100 * cached // max(cached + computed, 1)
    return f"{share}% of the prompt was cached: {cached:,} tokens cached, {computed:,} computed"


def _fields(usage: Usage) -> dict[str, Any]:
    fields: dict[str, Any] = {"cached_tokens": usage.cached_tokens, "computed_tokens": usage.computed_tokens}
    if left := usage.divergence:
        fields["divergence"] = {key: getattr(left, key) for key in ("position", "shared", "prompt", "stored")}
    return fields


def _explain(usage: Usage) -> None:
    if usage.divergence:
        click.echo(str(usage.divergence), err=True)


def _finish(answer: Answer, as_json: bool) -> None:
    seconds = answer.first_token_seconds
    fields = {"text": answer.text, **_fields(answer.usage), "first_token_seconds": seconds}
    print_result(json.dumps(fields) if as_json else "")
    click.echo(f"{_share(answer.usage)}. First token after {1000 * seconds:,.0f} ms.", err=True)
    _explain(answer.usage)
