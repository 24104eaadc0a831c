"""`serve`: label a folder in the browser, and detect over HTTP."""

import ipaddress
import secrets
from contextlib import nullcontext
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from cache_core import Budget
from cache_core.budget import MB
from cache_core.console import ModelCommand, help_section, size_option
from yoloe_cache.cli.classes import ClassOptions, class_options, embeddings_option
from yoloe_cache.cli.detector import DetectorOptions, detector_options
from yoloe_cache.cli.options import (
    exclude_option,
    save_dir_option,
    selection_options,
)

DEFAULT_MAX_BODY = 64 * MB


@click.command(cls=ModelCommand)
@click.argument("photos", metavar="[PHOTOS]...", nargs=-1)
@help_section("Labelling")
@save_dir_option
@exclude_option
@help_section("What to look for")
@class_options
@embeddings_option
@selection_options
@help_section("Listening")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option("--port", type=click.IntRange(0, 65_535), default=8321, show_default=True, help="0 for any.")
@click.option(
    "--token",
    envvar="YOLOE_CACHE_TOKEN",
    show_envvar=True,
    help="Clients must send this. [default: none on loopback, and elsewhere a new one]",
)
@size_option("--max-body", "The largest request. [default: 64MB]")
@help_section("Model, cache and speed")
@detector_options
@size_option("--image-budget", "Disk space for images' features; the folder remembers it. [default: 8GB]")
def serve(
    photos: tuple[str, ...],
    save_dir: Path | None,
    exclude: tuple[str, ...],
    wanted: ClassOptions,
    embeddings: Path | None,
    host: str,
    port: int,
    token: str | None,
    max_body: int | None,
    detector: DetectorOptions,
    image_budget: int | None,
    **options: Any,
) -> None:
    """Label photos in the browser, and detect over HTTP.

    \b
      yoloe-cache serve photos/ --save-dir out
      yoloe-cache serve --classes "person,fire truck"
    """
    from cache_core import serving
    from yoloe_cache.detection.detector import Detector
    from yoloe_cache.detection.image_cache import IMAGES
    from yoloe_cache.labelling.project import labelled_size
    from yoloe_cache.server.app import create_app
    from yoloe_cache.server.engine import Engine
    from yoloe_cache.server.session import Session

    if bool(photos) != bool(save_dir):
        raise click.UsageError("To label photos, give both them and a --save-dir, which keeps your work.")
    if options["overlap"] and not options["tile"]:
        raise click.UsageError("--overlap needs --tile.")
    given = wanted.given(embeddings)
    in_memory = None if image_budget is None else min(image_budget, IMAGES.default_hot_bytes)
    lazy = detector.lazy(save_dir, cache_images=True, image_budget=Budget(in_memory, image_budget))
    options |= {"class_conf": dict(options["class_conf"]) or None}
    options |= {"imgsz": wanted.imgsz or (None if embeddings else labelled_size(save_dir, lazy.model))}
    settings = {name: value for name, value in options.items() if value is not None}
    with serving.listen(host, port) as listener:
        is_private = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
        made_up = secrets.token_urlsafe(16) if token is None and not is_private else None
        access = serving.Access(host, DEFAULT_MAX_BODY if max_body is None else max_body, made_up or token)
        lazy.prepare()
        engine = Engine(Detector(**vars(lazy)), settings, wanted.template, given)
        with Session(engine, photos, save_dir, exclude) if save_dir else nullcontext() as session:
            address = serving.address_of(listener, host)
            if session:
                query = f"?token={quote(made_up)}" if made_up else ""
                greeting = f"Open {address}/{query} to label {len(session.photos):,} photos."
            else:
                greeting = f"Listening on {address} for POST /v1/detect." + f" The token is {made_up}" * bool(
                    made_up
                )
            serving.run(create_app(engine, session, access), listener, f"{greeting}\nCtrl+C stops.")
