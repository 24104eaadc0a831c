"""The `yoloe-cache` command. Its modules import torch and Ultralytics only once they need a model."""

import logging
import sys

import click

from cache_core.commands import cache_commands
from cache_core.console import Program
from cache_core.version import version_option
from yoloe_cache.cli.demo import demo
from yoloe_cache.cli.detect import detect
from yoloe_cache.cli.embeddings import embed, inspect
from yoloe_cache.cli.evaluate import evaluate
from yoloe_cache.cli.export import export
from yoloe_cache.cli.index import index
from yoloe_cache.cli.search import search
from yoloe_cache.cli.serve import serve
from yoloe_cache.cli.teach import teach
from yoloe_cache.messages import notices


class _NoticePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # A progress bar may have replaced the stream.


@click.group(
    cls=Program,
    commands=[demo, detect, embed, evaluate, export, index, inspect, search, serve, teach, cache_commands],
)
@version_option
def main() -> None:
    """Detect objects from text prompts, with the text encoder run once per class name.

    \b
      yoloe-cache demo
      yoloe-cache detect yard.jpg --classes "person,fire truck" --save-dir out
      yoloe-cache embed --classes "person,fire truck" --output yard.npz
      yoloe-cache detect photos/ --embeddings yard.npz --json
      yoloe-cache export --output exported --with-encoder
      yoloe-cache detect photos/ --classes-file data.yaml --save-dir out --format html --format yolo
      yoloe-cache serve photos/ --save-dir out
      yoloe-cache evaluate out --classes-file data.yaml
      yoloe-cache teach out --classes-file data.yaml --output taught.npz
      yoloe-cache index photos/ --index photos.index
      yoloe-cache search "fire truck" --index photos.index
    """
    notices.handlers, notices.propagate = [_NoticePrinter()], False
    notices.setLevel(logging.INFO)
