"""`--version`, under either name that the packages are installed by."""

from contextlib import suppress

import click

DISTRIBUTIONS = ("yoloe-cache", "yoloe-cache-slim")


def _show(context: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if not is_asked or context.resilient_parsing:
        return
    from importlib.metadata import PackageNotFoundError, version

    for name in DISTRIBUTIONS:
        with suppress(PackageNotFoundError):
            click.echo(f"{context.find_root().info_name}, version {version(name)}")
            context.exit()
    raise click.ClickException(f"Neither {' nor '.join(DISTRIBUTIONS)} is installed, so there is no version.")


version_option = click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show,
    help="Show the version and exit.",
)
