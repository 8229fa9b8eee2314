"""A screen of images whose crops are not extracted yet, so that its cell table can be checked first."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from opscorrect.datasets.images import ENTRIES, Crops, open_crops
from opscorrect.datasets.ingest import IngestPlan, write_cache
from opscorrect.distributed import SINGLE_PROCESS, DistributedContext
from opscorrect.outputs import DirectoryOutput, find_manifest
from opscorrect.outputs.dependencies import Dependency, record_dependency, record_image_dependency, select_local_paths
from opscorrect.paths import PathInput, to_absolute_path
from opscorrect.progress import log
from opscorrect.screen.screen import open_screen
from opscorrect.screen.source import Source

_SHORT_KEY_LENGTH = 8
_STORE_TABLES = "*/*/*/tables"
"""The groups in which ngio stores tables, relative to an OME-Zarr plate."""


class PendingCrops:
    """The attributes of the `Crops` that `extract` will return, known from the tables and the image headers.

    Channels that are named as in `channel_order` are put in that order.
    """

    has_images = True

    def __init__(self, source: Source, channel_order: Sequence[str] = ()) -> None:
        screen = open_screen(source, channel_order)
        self.plan = IngestPlan.from_screen(screen)
        self.source = screen.source
        self.cells = screen.cells
        self.left_out = screen.left_out
        self.aliases = screen.aliases
        self.channels = screen.channels
        self.crop = screen.crop
        self.size = screen.size
        self.sample_shape = len(screen.channels), screen.size, screen.size
        self.key = self.plan.key

    def describe_input(self) -> dict[str, str]:
        """Describe how the input was interpreted, by topic."""
        return self.plan.screen.input_summary

    def record_dependencies(self) -> list[Dependency]:
        """Record the state of the tables and the images."""
        return self._dependencies

    @cached_property
    def _dependencies(self) -> list[Dependency]:
        screen = self.plan.screen
        arrays = [array for image in screen.images for array in (*image.arrays, image.mask) if array is not None]
        image_paths = select_local_paths(screen.ready_cut.files if screen.ready_cut else (a.path for a in arrays))
        dependencies = []
        for path in select_local_paths(screen.tables):
            store_tables = list(path.glob(_STORE_TABLES)) if path.is_dir() else []
            image_paths += store_tables
            if not store_tables:
                dependencies.append(record_dependency(path))
        roots = set(select_local_paths(self.source.plates))
        paths_by_root = defaultdict(list)
        for path in image_paths:
            root = next((parent for parent in (path, *path.parents) if parent in roots), path)
            paths_by_root[root].append(path)
        return dependencies + [record_image_dependency(root, paths) for root, paths in paths_by_root.items()]

    def create_output(self, path: PathInput) -> DirectoryOutput:
        """Create the output of a crop cache at `path`."""
        return DirectoryOutput(path, "crops", self.key, self.source.plates, self.record_dependencies())

    def extract(self, beside: Path, ranks: DistributedContext = SINGLE_PROCESS, scheduler: str | None = None) -> Crops:
        """Open the matching cache, or write one beside the path `beside`. A cache that differs is left unchanged."""
        crops = open_crops(ranks.run_on_main_rank(lambda: self._find_or_write_cache(beside, scheduler)))
        crops.log_row_counts()
        # A reused cache may have been written from a copy of the screen. Only the cache has the measured scale.
        scale = crops.source
        source = replace(self.source, pixel_types=scale.pixel_types, intensity_levels=scale.intensity_levels)
        return replace(crops, source=source, dependencies=self.record_dependencies())

    def _find_or_write_cache(self, beside: Path, scheduler: str | None) -> Path:
        parent = Path(to_absolute_path(beside)).parent
        candidates = [parent / "crops", parent / f"crops-{self.key[:_SHORT_KEY_LENGTH]}", parent / f"crops-{self.key}"]
        for directory in (*candidates, Path("crops")):
            has_key = (find_manifest(directory) or {}).get("key") == self.key
            if has_key and all((directory / name).exists() for name in ENTRIES):
                log.info(f"Reusing the crops in {directory}.")
                self.create_output(directory).refresh_dependencies()
                return directory
        unused = (path for path in candidates if not path.exists() and path != Path(to_absolute_path(beside)))
        directory = next(unused, candidates[-1])
        write_cache(self.plan, self.create_output(directory), scheduler)
        return directory
