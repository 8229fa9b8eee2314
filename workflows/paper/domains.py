"""Camelyon17-WILDS, PACS or VLCS, with the options and outputs of cmnist.py. The default settings need a GPU."""

from pathlib import Path
from typing import Any

import click
import runner
from fitting import Budget
from tasks import ImageFiles, list_camelyon17_images, list_domain_images

_SIZES_AND_BUDGETS = {
    "camelyon17": (96, Budget("densenet121", steps=10_000, batch_size=512, learning_rate=1e-3)),
    "pacs": (224, Budget("resnet50", steps=5000, batch_size=128, learning_rate=1e-3)),
    "vlcs": (224, Budget("resnet50", steps=5000, batch_size=128, learning_rate=1e-3)),
}


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(_SIZES_AND_BUDGETS), case_sensitive=False))
@click.option("--data", type=runner.EXISTING_DIRECTORY, required=True, help="camelyon17_v1.0, or the domains' parent.")
@click.option("--test-env", help="For PACS and VLCS, the directory name of the domain to test on.")
@click.option("--size", type=click.IntRange(16), help="Side of the images.  [default: 96 for camelyon17, else 224]")
@runner.add_options
def main(name: str, data: Path, test_env: str | None, size: int | None, **options: Any) -> None:
    if name == "camelyon17" and test_env:
        raise click.UsageError("Camelyon17 has an official test hospital, so it takes no --test-env.")
    default_size, budget = _SIZES_AND_BUDGETS[name]

    def open_source(cache_directory: Path) -> ImageFiles:
        table = list_camelyon17_images(data) if name == "camelyon17" else list_domain_images(data, test_env)
        return ImageFiles(table, size or default_size, cache_directory)

    runner.run_experiment(open_source, budget, options)


if __name__ == "__main__":
    main()
