"""`text-cache responses`: looking into the response cache, and erasing from it."""

import json
import math
from datetime import datetime
from typing import Any

import click

from cache_core.console import Command, cache_option, json_option, printable
from cache_core.stores.locations import MEMORY, resolve_location
from text_cache.cli.durations import duration
from text_cache.responses.cache import ResponseCache
from text_cache.responses.inspect import StoredResponse
from text_cache.responses.usage import Prices

SHOWN_CHARACTERS = 60


@click.group()
def responses() -> None:
    """Look into the stored responses, or erase some.

    \b
      text-cache responses list --model gpt-5.6-sol
      text-cache responses show 3fa9c1
      text-cache responses erase --older-than 7d
      text-cache responses savings --price gpt-5.6-sol=5,30
      text-cache responses export tests/recordings
    """


def _conditions(command: Command) -> Command:
    for option in (
        click.option("--older-than", type=duration, metavar="TIME", help="Such as 10m, 2h or 7d."),
        click.option("--model", help="Only this model's."),
        click.option("--tag", help="Only those with this tag."),
        click.option("--salt", help="Only those with this salt."),
    ):
        command = option(command)
    return command


@responses.command("list")
@_conditions
@cache_option
@json_option
def list_entries(cache: str | None, as_json: bool, **conditions: Any) -> None:
    """List entries, newest first.

    A line has the key, time, tokens, model, tags and question.
    """
    entries = _open(cache).list(**conditions)
    for entry in entries:
        fields = {name: value for name, value in vars(entry).items() if name != "response"}
        click.echo(json.dumps(fields) if as_json else _line(entry))
    if not entries:
        click.echo("No stored response was found.", err=True)


@responses.command()
@click.argument("key")
@cache_option
def show(key: str, cache: str | None) -> None:
    """Print an entry as JSON. The start of its key will do."""
    text = json.dumps(vars(_open(cache).show(key)), indent=2, ensure_ascii=False)
    click.echo("".join(c if c.isprintable() or c == "\n" else json.dumps(c)[1:-1] for c in text))


@responses.command()
@click.argument("key", required=False)
@_conditions
@cache_option
def erase(key: str | None, cache: str | None, **conditions: Any) -> None:
    """Delete one entry, or those that meet all given conditions."""
    count = _open(cache).erase(key, **conditions)
    click.echo(f"Erased {count:,} {'entry' if count == 1 else 'entries'}.")


@responses.command()
@click.argument("key", required=False)
@cache_option
def explain(key: str | None, cache: str | None) -> None:
    """Say how a missed request differs from the nearest stored one.

    KEY is from `list`, or from a response's x-response-cache-key header. The default is the latest miss.
    """
    click.echo(printable(str(_open(cache).explain(key)), keep="\n"))


@responses.command()
@click.argument("folder", type=click.Path(file_okay=False))
@_conditions
@cache_option
def export(folder: str, cache: str | None, **conditions: Any) -> None:
    """Write entries as files to commit, with no credential or expiry."""
    if not (count := _open(cache).export_recordings(folder, **conditions)):
        raise ValueError("No stored response was found, so nothing was exported.")
    click.echo(f"Exported {count:,} {'recording' if count == 1 else 'recordings'}.")


@responses.command("import")
@click.argument("folder", type=click.Path(exists=True, file_okay=False))
@cache_option
def import_files(folder: str, cache: str | None) -> None:
    """Load exported files, to be replayed under any API key."""
    if not (count := _open(cache).import_recordings(folder)):
        raise ValueError(f"There are no recordings in {folder}.")
    click.echo(f"Imported {count:,} {'recording' if count == 1 else 'recordings'}.")


def _price(text: str) -> tuple[str, Prices]:
    model, _, numbers = text.rpartition("=")
    try:
        given = [float(number) / 1e6 for number in numbers.split(",")]
    except ValueError:
        given = []
    if len(given) not in (2, 4) or not all(0 <= price < math.inf for price in given):
        raise click.BadParameter(f"A price is [MODEL=]INPUT,OUTPUT or with ,READ,WRITTEN too, not {text!r}.")
    uncached, output, *of_caching = given
    usual = Prices()
    read, written = of_caching or (uncached * usual.read, uncached * usual.written)
    return model or "*", Prices(uncached, read, written, uncached * usual.written_1h, output)


@responses.command()
@click.option(
    "--price",
    "prices",
    type=_price,
    multiple=True,
    metavar="[MODEL=]INPUT,OUTPUT[,READ,WRITTEN]",
    help="For a million tokens. Without a model, it is that of all others. Repeat it for more.",
)
@cache_option
@json_option
def savings(prices: tuple[tuple[str, Prices], ...], cache: str | None, as_json: bool) -> None:
    """Say what replays and the providers' prompt caching have saved."""
    found = _open(cache).savings(dict(prices))
    if as_json:
        names = "cost", "cost_without_caching", "unmeasured_calls", "saved", "share"
        click.echo(json.dumps({name: getattr(found, name) for name in names}))
        return
    digits, unit = (4 if found.cost_without_caching < 1 else 2, "") if prices else (0, " tokens' worth")
    saved, whole = (f"{amount:,.{digits}f}" for amount in (found.saved, found.cost_without_caching))
    click.echo(f"Saved {saved} of {whole}{unit} ({found.share:.0%}).")
    if found.unmeasured_calls:
        click.echo(f"Left out: {found.unmeasured_calls:,} calls that reported no usage, and their replays.")


def _open(location: str | None) -> ResponseCache:
    if resolve_location(location) == MEMORY:
        raise ValueError("A memory:// cache ends with its process. Give --cache a folder.")
    return ResponseCache(location)


def _line(entry: StoredResponse) -> str:
    stored = f"{datetime.fromtimestamp(entry.stored_at):%Y-%m-%d %H:%M}" if entry.stored_at else "-"
    question = " ".join(_last_text(entry.request).split())[:SHOWN_CHARACTERS]
    tags = ",".join(entry.tags) or "-"
    return printable(
        f"{entry.key[:12]}  {stored:16}  {entry.tokens:7,}  {entry.model or '-'}  {tags}  {question}"
    )


def _last_text(value: Any) -> str:
    while isinstance(value, dict | list) and value:
        if isinstance(value, list):
            value = value[-1]
        else:
            value = next(filter(None, map(value.get, ("messages", "input", "prompt", "content", "text"))), "")
    return value if isinstance(value, str) else ""
