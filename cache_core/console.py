"""What the command-line tools share: common options, a clean stdout, and mistakes reported in one line."""

import atexit
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Any, TextIO, TypeVar

import click

from cache_core.budget import parse_size
from cache_core.stores.index import close_idle_connections
from cache_core.stores.locations import LOCATION_VARIABLE

F = TypeVar("F", bound=Callable[..., Any])
Command = Callable[..., None]

_RESULTS = f"{__name__}.results"

cache_option = click.option(
    "--cache",
    metavar="WHERE",
    help=f"A folder, memory:// or redis://HOST. [default: ${LOCATION_VARIABLE}, or your cache folder]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, one object a line.")


def size_option(name: str, description: str) -> Callable[[F], F]:
    return click.option(name, type=_size, metavar="SIZE", help=description)


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:  # Older versions of click would drop its message.
        raise click.BadParameter(str(error)) from error


def option_group(
    argument: str, kind: type[Any], *options: Callable[[Any], Any]
) -> Callable[[Command], Command]:
    """Add options to a command, and pass their values as one argument, a dataclass of their names."""

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_group(**values: Any) -> None:
            chosen = {field.name: values.pop(field.name) for field in fields(kind)}
            command(**{argument: kind(**chosen)}, **values)

        decorated: Command = with_group
        for option in reversed(options):
            decorated = option(decorated)
        return decorated

    return decorate


def help_section(title: str) -> Callable[[F], F]:
    """Give a heading in `--help` to the options between this decorator and the next of its kind."""

    def decorate(command: F) -> F:
        for option in vars(command)["__click_params__"]:
            vars(option).setdefault("section", title)
        return command

    return decorate


def one_line(message: object) -> str:
    return " ".join(line.strip() for line in str(message).splitlines())


def printable(text: str, keep: str = "") -> str:
    """Spell out the control characters in users' text, so that a terminal doesn't obey them."""
    return "".join(c if c.isprintable() or c in keep else c.encode("unicode_escape").decode() for c in text)


def results_stream() -> TextIO:
    """Return the real stdout, which a `ModelCommand` has set aside."""
    stream: TextIO = click.get_current_context().meta[_RESULTS]
    return stream


def print_result(text: str = "", nl: bool = True) -> None:
    click.echo(text, results_stream(), nl)


class ModelCommand(click.Command):
    """A command that loads a model. Only `print_result` reaches stdout; all else goes to stderr."""

    def invoke(self, ctx: click.Context) -> Any:
        with _private_stdout() as ctx.meta[_RESULTS], redirect_stdout(sys.stderr):
            return super().invoke(ctx)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (row := option.get_help_record(ctx)):
                sections.setdefault(getattr(option, "section", "Options"), []).append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)


@contextmanager
def _private_stdout() -> Iterator[TextIO]:
    """Divert stdout's descriptor too, because native libraries and child processes write to it."""
    if sys.stdout is not sys.__stdout__ or sys.stdout is None or sys.__stderr__ is None:
        yield sys.stdout  # The caller captures it, or has closed it.
        return
    sys.stdout.flush()
    with ExitStack() as stack:
        results = stack.enter_context(
            os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
        )
        os.dup2(2, 1)
        stack.callback(os.dup2, results.fileno(), 1)
        stack.callback(sys.stdout.flush)
        yield results


def _exit_quickly() -> None:
    """Skip the last collections of garbage, which take half a second once torch is imported."""
    close_idle_connections()  # They would have closed these, and closing moves SQLite's log into its file.
    gc.freeze()


class Program(click.Group):
    """A top-level command. The library raises ValueError or OSError for whatever a user can get wrong."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Wrap the descriptions, which click would cut off at the end of the line."""
        commands = ((name, self.get_command(ctx, name)) for name in self.list_commands(ctx))
        with formatter.section("Commands"):
            formatter.write_dl(
                [(name, command.get_short_help_str(sys.maxsize)) for name, command in commands if command]
            )

    def invoke(self, ctx: click.Context) -> Any:
        atexit.register(_exit_quickly)
        if sys.stderr is None:  # The caller closed it, and `print` would send our messages to stdout.
            sys.stderr = Path(os.devnull).open("w", errors="ignore")  # noqa: SIM115
        logging.basicConfig(format="Warning: %(message)s", level=logging.WARNING)
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # A name may not fit the terminal's encoding.
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_: print(
                    f"Warning: {one_line(message)}", file=sys.stderr
                )
                return super().invoke(ctx)
        except (BrokenPipeError, click.exceptions.NoArgsIsHelpError):
            raise  # click ends quietly before `head`, and prints the help of a bare group.
        except click.UsageError as error:
            raise click.UsageError(error.format_message()) from error  # Without a context it prints no usage.
        except (ValueError, OSError) as error:
            raise click.ClickException(printable(one_line(error))) from error
