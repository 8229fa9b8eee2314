"""The command line: options and messages only."""

import logging
from typing import Any

import click
from tqdm import tqdm

import opscorrect as oc
from opscorrect.cli.cluster import run_cluster
from opscorrect.cli.config import ConfigOption
from opscorrect.cli.demo import run_demo
from opscorrect.cli.embed import run_embed
from opscorrect.cli.evaluate import run_evaluate
from opscorrect.cli.explore import run_explore
from opscorrect.cli.ingest import run_ingest
from opscorrect.cli.inspect import run_inspect
from opscorrect.cli.profiles import run_profiles
from opscorrect.cli.simulate import run_simulate
from opscorrect.cli.swap import run_swap
from opscorrect.cli.train import run_train
from opscorrect.errors import OpscorrectError
from opscorrect.progress import is_main_rank, log


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        with tqdm.external_write_mode():
            click.echo(prefix + record.getMessage(), err=True)


class _CommandGroup(click.Group):
    def invoke(self, context: click.Context) -> Any:
        handler = _ConsoleHandler()
        log.addHandler(handler)
        log.setLevel(logging.INFO if is_main_rank() else logging.ERROR)
        logging.getLogger("tifffile").setLevel(logging.CRITICAL)  # A damaged file gets only opscorrect's message.
        try:
            return super().invoke(context)
        except OpscorrectError as error:
            raise click.ClickException(str(error)) from error
        finally:
            log.removeHandler(handler)


@click.group(cls=_CommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(oc.__version__)
def main() -> None:
    """Batch-corrected cell embeddings for optical pooled screens.

    \b
        opscorrect train --plates plates.zarr --env well
        opscorrect embed
        opscorrect evaluate --corum humanComplexes.txt
    """  # noqa: D301


for command in (
    run_demo,
    run_simulate,
    run_inspect,
    run_ingest,
    run_train,
    run_embed,
    run_evaluate,
    run_profiles,
    run_cluster,
    run_explore,
    run_swap,
):
    command.params.append(ConfigOption())
    main.add_command(command)
