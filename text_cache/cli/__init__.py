"""The `text-cache` command. Its modules import torch and transformers only once they need a model."""

import click

from cache_core.commands import cache_commands
from cache_core.console import Program
from cache_core.version import version_option
from text_cache.cli.commands import chat, generate, warm
from text_cache.cli.demo import demo
from text_cache.cli.responses import responses
from text_cache.cli.serve import serve


@click.group(cls=Program, commands=[demo, generate, chat, warm, serve, responses, cache_commands])
@version_option
def main() -> None:
    """Compute each prompt prefix once, and pay for each response once.

    \b
      text-cache demo
      text-cache warm --system-file manual.txt
      text-cache generate --system-file manual.txt "How do I reset it?"
      text-cache generate --document oslo.txt --document kyoto.txt "Where is the best view?"
      text-cache generate --schema guides.yaml --use system,lisbon "What should I see?"
      text-cache chat --model HuggingFaceTB/SmolLM2-135M-Instruct
      text-cache chat --model model.gguf
      text-cache serve --upstream https://api.openai.com
      text-cache responses list
    """
