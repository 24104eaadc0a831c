"""The options that choose a language model and its texts, and loading what they name."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from cache_core import Budget
from cache_core.console import cache_option, option_group, size_option
from cache_core.stores.locations import resolve_location
from cache_core.texts import read_text
from text_cache.cli.assistant import Assistant
from text_cache.local.chat import is_gguf, load_chat_model
from text_cache.local.storage import DAY
from text_cache.local.transformers.documents.schema import Schema, select


@dataclass(frozen=True)
class ModelOptions:
    model: str
    system: str | None
    system_file: Path | None
    salt: str | None
    device: str | None
    dtype: str | None
    context: int | None
    cache: str | None
    hot_budget: int | None
    disk_budget: int | None

    def system_text(self) -> str | None:
        if self.system_file is None:
            return self.system
        if self.system is not None:
            raise click.UsageError("Give --system or --system-file, not both.")
        text = read_text(self.system_file)
        return text if text.strip() else None  # Not stripped, or a program that reads the file would miss.

    def load(self, ttl: float = DAY) -> Assistant:
        system = self.system_text()
        model = load_chat_model(
            self.model,
            cache=resolve_location(self.cache),
            budget=Budget(self.hot_budget, self.disk_budget),
            ttl=ttl,
            device=self.device,
            dtype=self.dtype,
            context=self.context,
        )
        return Assistant(model, system, self.salt)

    def load_for_parts(self, ttl: float = DAY) -> Assistant:
        """Load a model that can run documents and modules."""
        if is_gguf(self.model):
            raise click.UsageError("--document and --schema need a transformers model, not a GGUF file.")
        if self.context:
            raise click.UsageError("--context doesn't apply to --document and --schema. Leave it out.")
        return self.load(ttl)


model_options = option_group(
    "options",
    ModelOptions,
    click.option(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        show_default=True,
        help="A Hugging Face name, a folder or a .gguf file.",
    ),
    click.option("--system", metavar="TEXT", help="The text that every prompt starts with."),
    click.option(
        "--system-file",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="The same, from a UTF-8 file.",
    ),
    click.option("--salt", help="Only runs with the same salt share prefixes."),
    click.option("--device", help="cpu, cuda, cuda:1, mps... [default: a GPU if there is one]"),
    click.option(
        "--dtype",
        type=click.Choice(["float32", "bfloat16", "float16"]),
        help="[default: float32 on the CPU, the model's own elsewhere]",
    ),
    click.option(
        "--context",
        type=click.IntRange(2, 2**24),
        metavar="TOKENS",
        help="For prompt and answer. [default: the model's own, and at most 8,192 for a GGUF file]",
    ),
    cache_option,
    size_option("--hot-budget", "Memory for KV. [default: a tenth of the device's]"),
    size_option(
        "--disk-budget", "Disk space for KV; the folder remembers it. [default: 8GB, or 4GB on Redis]"
    ),
)


def read_schema(file: Path, options: ModelOptions) -> Schema:
    if options.system is not None or options.system_file is not None:
        raise click.UsageError("With --schema, make the system text one of its modules.")
    return Schema.load(file)


def read_choice(schema: Schema, use: Sequence[str], slots: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Check --use and --slot now, so that a mistake doesn't wait for the model to load."""
    if not (names := [name for listed in use for name in listed.split(",") if name.strip()]):
        raise click.UsageError(f"Name the modules to use, such as --use {schema.names[0]}.")
    values: dict[str, str] = {}
    for slot in slots:
        name, has_value, value = slot.partition("=")
        if not has_value or name in values:
            raise click.UsageError(f"Give each --slot once, as NAME=VALUE, not as {slot!r}.")
        values[name] = value
    return select(schema, names, values)


def read_documents(files: tuple[Path, ...], schema: Path | None) -> list[str]:
    """Read the files now, so that a mistake doesn't wait for the model to load."""
    if files and schema:
        raise click.UsageError("Give --schema or --document, not both.")
    texts = [read_text(file) for file in files]
    for file, text in zip(files, texts, strict=True):
        if not text.strip():
            raise ValueError(f"{file} is empty.")
    return texts


document_option = click.option(
    "--document",
    "documents",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    multiple=True,
    help="A UTF-8 file that is computed once, whatever its place in a prompt. Repeat it for more.",
)
schema_option = click.option(
    "--schema",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A YAML file of prompt modules. They are computed apart, so answers are approximate.",
)
