"""After each fault the cache must open, serve no wrong value, keep its budget and leave no stray file."""

import logging
import random
import tempfile
import time
from pathlib import Path

import click

from tests.stress import folders, outages
from tests.stress.workload import Trial
from tests.support import servers

FAULTS = {fault.__name__: (group, fault) for group in (folders, outages) for fault in group.FAULTS}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(FAULTS)))
@click.option("--seed", default=0, help="Fixes the keys, the delays and the damage, but not the scheduler.")
@click.option("--quick", is_flag=True, help="Seconds rather than minutes.")
def main(names, seed, quick):
    logging.disable()  # Every fault is logged, as it should be.
    for name in names or FAULTS:
        group, fault = FAULTS[name]
        if group is outages and not servers.PROGRAM:
            click.echo(f"{name}: skipped, because {servers.MISSING}")
            continue
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            group.run(fault, Trial(Path(folder), random.Random(f"{seed} {name}"), quick))
        click.echo(f"{name}: passed in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
