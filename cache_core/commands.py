"""`cache stats|prune|clear`, the same under every command-line tool."""

import json
from collections.abc import Mapping
from dataclasses import asdict

import click

from cache_core.console import cache_option, json_option, size_option
from cache_core.stats import describe_token_reuse, token_reuse
from cache_core.stores import open_store
from cache_core.stores.base import Store, Usage
from cache_core.stores.locations import resolve_location, shown

kind_option = click.option("--kind", help="Only this kind of entry, as `cache stats` names it.")


@click.group("cache")
def cache_commands() -> None:
    """Look at the cache, shrink it or empty it."""


@cache_commands.command()
@cache_option
@json_option
def stats(cache: str | None, as_json: bool) -> None:
    """Show each kind's size, and its counts summed over all processes."""
    usage, location = _store(cache).usage(), shown(resolve_location(cache))
    if as_json:
        kinds = {kind: {"token_reuse": token_reuse(u.counters), **asdict(u)} for kind, u in usage.items()}
        click.echo(json.dumps({"cache": location, "kinds": kinds}))
    elif usage:
        click.echo(f"Cache: {location}")
        print_usage(usage)
    else:
        click.echo(f"The cache at {location} is empty.")


@cache_commands.command()
@cache_option
@kind_option
@size_option("--max-size", "Also shrink each kind to this size, such as 200MB.")
def prune(cache: str | None, kind: str | None, max_size: int | None) -> None:
    """Delete expired entries, those over budget and leftover files."""
    store = _store(cache)
    click.echo(f"Removed {sum(store.prune(name, max_size) for name in _kinds(store, kind)):,} entries.")


@cache_commands.command()
@cache_option
@kind_option
@click.option("--yes", is_flag=True, help="Don't ask first.")
def clear(cache: str | None, kind: str | None, yes: bool) -> None:
    """Delete all entries. Files and keys that the cache didn't write stay."""
    store = _store(cache)
    kinds = _kinds(store, kind)
    if kinds and not yes:
        location = shown(resolve_location(cache))
        click.confirm(f"Delete all {', '.join(kinds)} in {location}?", abort=True, err=True)
    click.echo(f"Removed {sum(store.clear(name) for name in kinds):,} entries.")


def print_usage(usage: Mapping[str, Usage]) -> None:
    # Here, because every command imports this module, and rich is slow to import.
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Table
    from rich.text import Text

    table = Table("kind", box=None, pad_edge=False)
    for heading in ("entries", "size", "budget", "hits", "misses", "hit rate"):
        table.add_column(heading, justify="right")
    others = []
    for kind, used in usage.items():
        counters = dict(used.counters)
        hits, misses = counters.pop("hits", 0), counters.pop("misses", 0)
        sizes = decimal(used.bytes), "-" if used.budget is None else decimal(used.budget)
        rate = f"{hits / (hits + misses):.0%}" if hits + misses else "-"
        if reuse := describe_token_reuse(counters):
            click.echo(f"{kind}: {reuse}")
            rate = "-"  # One shared token makes a hit, so the rate would flatter.
        table.add_row(Text(kind), f"{used.entries:,}", *sizes, f"{hits:,}", f"{misses:,}", rate)
        others += [f"{kind}: {name.replace('_', ' ')}: {count:,}" for name, count in counters.items()]
    Console().print(table)
    for line in others:
        click.echo(line)


def _store(location: str | None) -> Store:
    store = open_store(location)
    if store is None:
        raise ValueError("A memory:// cache ends with its process. Give --cache a folder.")
    return store


def _kinds(store: Store, wanted: str | None) -> list[str]:
    kinds = store.kinds()
    if wanted is not None and wanted not in kinds:
        raise ValueError(f"This cache has no kind {wanted!r}. It has: {', '.join(kinds) or 'nothing'}.")
    return kinds if wanted is None else [wanted]
