"""Fills a crop cache block by block, and resumes from the blocks that are finished."""

import errno
import os
import shutil
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from opscorrect.cells import exclusions
from opscorrect.datasets.blanks import find_blank_crops
from opscorrect.datasets.dask_workers import open_extractor
from opscorrect.datasets.extraction import Block, CropBatch, plan_blocks
from opscorrect.datasets.images import CELLS, CHECKSUM, ENTRIES, LEFT_OUT, LEFT_OUT_CSV, PIXELS, SLOT
from opscorrect.errors import InputError
from opscorrect.io.delimited import normalize_column_name
from opscorrect.outputs import (
    MANIFEST,
    DirectoryOutput,
    compute_fingerprint,
    create_manifest,
    require_space,
    write_csv,
    write_json,
)
from opscorrect.progress import create_progress_bar, log, map_in_threads
from opscorrect.screen.screen import Screen

_JOURNAL = "finished"
_INTENSITY_SAMPLE_COUNT = 64
_DISK_BLOCK_BYTES = 512


@dataclass(frozen=True)
class IngestPlan:
    """The work of extracting a screen's crops.

    Attributes
    ----------
    blocks
        The rows of the cells of each unit of work.
    table_key
        A fingerprint of the table and the settings, which decide where each crop goes.
    block_stamps
        The state of each block's files, so that repairing one file costs only its own blocks.
    """

    screen: Screen
    blocks: list[np.ndarray]
    table_key: str
    block_stamps: list[str]

    @classmethod
    def from_screen(cls, screen: Screen) -> "IngestPlan":
        """Divide `screen` into blocks, and record the state of its files."""
        blocks = plan_blocks(screen)
        source = screen.source
        if screen.ready_cut:
            stamps = [screen.ready_cut.compute_stamp(screen.image_indices[rows]) for rows in blocks]
        else:
            image_stamps = map_in_threads(
                "Checking files", lambda image: image.compute_stamp(source.mask_neighbours), screen.images
            )
            stamps = [image_stamps[screen.image_indices[rows[0]]] for rows in blocks]
        tables = [_hash_table(screen.cells.assign(**{SLOT: screen.image_indices})), _hash_table(screen.left_out)]
        channels = screen.channels if source.channel_names else screen.images[0].stamp_names
        settings: list[object] = [screen.crop, screen.size, channels, source.mask_neighbours, screen.dtype.name]
        # The scales enter the key only where they change pixels, so that earlier caches keep theirs.
        if (screen.boxes != screen.crop).any() or (screen.intensity_factors != 1).any():
            settings += [screen.boxes.tolist(), screen.intensity_factors.tolist()]
        aliases = {role: normalize_column_name(name) for role, name in screen.aliases.items()}
        table_key = compute_fingerprint(tables, settings, aliases)
        return cls(screen, blocks, table_key, stamps)

    @property
    def key(self) -> str:
        """The key of the cache. An unfinished cache is found by its start, which the files' state does not change."""
        return self.table_key[:16] + compute_fingerprint(self.table_key, self.block_stamps)[:16]

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return len(self.screen.cells), len(self.screen.channels), self.screen.size, self.screen.size

    @property
    def bytes(self) -> int:
        return int(np.prod(self.shape)) * self.screen.dtype.itemsize


def _hash_table(table: pd.DataFrame) -> tuple[list[str], int]:
    """Return a value that is the same for any order of the rows and columns."""
    names = sorted(table)
    return names, int(pd.util.hash_pandas_object(table[names], index=False).to_numpy().sum())


def write_cache(plan: IngestPlan, output: DirectoryOutput, scheduler: str | None = None) -> None:
    """Extract the crops of a screen into a crop cache, resuming an interrupted attempt.

    Parameters
    ----------
    plan
        The screen and its blocks.
    output
        The directory of the cache, which appears only when it is complete.
    scheduler
        The address of a Dask scheduler, or None for this machine's threads.

    Raises
    ------
    InputError
        If an image is damaged, or every crop is blank.
    """
    with open_extractor(scheduler) as (extract, thread_count), output.stage_output(ENTRIES, resume=True) as directory:
        for stale_journal in set(directory.parent.glob(f"*/{_JOURNAL}")) - {directory / _JOURNAL}:
            shutil.rmtree(stale_journal.parent)
        writer = PixelWriter(directory, plan)
        with threadpool_limits(1, "blas"), create_progress_bar("Cutting", plan.shape[0], "cells") as bar:

            def complete_block(index: int) -> bool:
                was_finished = writer.has_block(index)
                if not was_finished:
                    writer.write_block(index, extract(Block.from_screen(plan.screen, plan.blocks[index])))
                bar.update(len(plan.blocks[index]))
                return was_finished

            pool = ThreadPoolExecutor(thread_count)
            try:
                resumed_count = sum(pool.map(complete_block, range(len(plan.blocks))))
            finally:
                pool.shutdown(cancel_futures=True)
        if resumed_count:
            log.info(f"Continued from {resumed_count:,} finished tiles or blocks, of {len(plan.blocks):,}.")
        _write_tables(plan, writer.finish_file(), directory)
        shutil.rmtree(writer.journal)


class PixelWriter:
    """Writes the pixel file, and a journal entry for each finished block.

    Crops are written, not memory-mapped: a full disk is then an error and not a crash, and no pages stay resident.
    """

    def __init__(self, directory: Path, plan: IngestPlan) -> None:
        self.plan = plan
        self.path = directory / PIXELS
        self.journal = directory / _JOURNAL
        self.crop_bytes = plan.bytes // plan.shape[0]
        self.record_type = np.dtype(
            [("zeros", "u1", (plan.shape[1],)), ("finite", "?"), ("checksum", "f8"), ("crc", "u4")]
        )
        self.records = np.empty(plan.shape[0], self.record_type)
        written_bytes = _DISK_BLOCK_BYTES * self.path.stat().st_blocks if self.path.exists() else 0
        require_space(self.path, plan.bytes - written_bytes)
        self.journal.mkdir(exist_ok=True)
        self.path.touch()
        with self.path.open("r+b") as file:
            header = {"descr": plan.screen.dtype.str, "fortran_order": False, "shape": plan.shape}
            np.lib.format.write_array_header_1_0(file, header)
            self.header_bytes = file.tell()

    def _get_entry_path(self, index: int) -> Path:
        return self.journal / f"{index}-{self.plan.block_stamps[index]}.npy"

    def _list_offsets(self, index: int) -> list[int]:
        return (self.header_bytes + self.crop_bytes * self.plan.blocks[index].astype(np.int64)).tolist()

    def has_block(self, index: int) -> bool:
        """Return whether block `index` was finished from the same files, and its pixels reached the disk."""
        try:
            records = np.load(self._get_entry_path(index))
        except (OSError, ValueError, EOFError):
            return False
        with self.path.open("rb") as file:
            crcs = [
                zlib.crc32(os.pread(file.fileno(), self.crop_bytes, offset)) for offset in self._list_offsets(index)
            ]
        if records["crc"].tolist() != crcs:
            return False
        self.records[self.plan.blocks[index]] = records
        return True

    def write_block(self, index: int, batches: Iterable[CropBatch]) -> None:
        """Write the crops of block `index`, and then its journal entry."""
        offsets = self._list_offsets(index)
        records = np.empty(len(offsets), self.record_type)
        start = 0
        with self.path.open("r+b", buffering=0) as file:
            for batch in batches:
                rows = slice(start, start + len(batch.pixels))
                self._write_crops(file.fileno(), batch.pixels, offsets[rows])
                records["zeros"][rows] = batch.zero_extents
                records["finite"][rows] = batch.is_finite
                records["checksum"][rows] = batch.checksums
                records["crc"][rows] = list(map(zlib.crc32, batch.pixels))
                start = rows.stop
        np.save(self._get_entry_path(index), records)
        self.records[self.plan.blocks[index]] = records

    def _write_crops(self, descriptor: int, crops: np.ndarray, offsets: list[int]) -> None:
        try:
            for crop, offset in zip(crops, offsets, strict=True):
                if os.pwrite(descriptor, crop, offset) < self.crop_bytes:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.path) from error

    def finish_file(self) -> np.ndarray:
        """Flush the pixels to the disk, and return the record of every cell."""
        with self.path.open("r+b") as file:
            os.fsync(file.fileno())
        return self.records


def _write_tables(plan: IngestPlan, records: np.ndarray, directory: Path) -> None:
    screen = plan.screen
    is_blank, is_partly_blank = find_blank_crops(records["zeros"])
    dropped = exclusions.ExclusionReasons(exclusions.LEFT_OUT, len(records))
    dropped.mark_rows("not_finite", ~records["finite"])
    dropped.mark_rows("blank", is_blank)
    qc = exclusions.ExclusionReasons(exclusions.QC, screen.cells["qc_reason"])
    qc.mark_rows("partly_blank", is_partly_blank)
    if not dropped.is_included.any():
        raise InputError(
            f"No crop holds an image ({dropped.format_counts()}). Check that {screen.images[0].path} is complete."
        )
    cells = screen.cells.assign(
        qc_reason=qc.to_categorical(), **{SLOT: np.arange(len(records)), CHECKSUM: records["checksum"]}
    )
    cells[dropped.is_included].to_parquet(directory / CELLS, index=False)
    left_out = pd.concat([screen.left_out, dropped.list_excluded_rows(screen.cells)], ignore_index=True)
    left_out.to_parquet(directory / LEFT_OUT, index=False)
    write_csv(directory / LEFT_OUT_CSV, left_out)

    slots = np.flatnonzero(dropped.is_included)
    sample_slots = slots[:: max(1, len(slots) // _INTENSITY_SAMPLE_COUNT)]
    source = screen.record_intensity_scale(np.load(directory / PIXELS, mmap_mode="r")[sample_slots])
    manifest = create_manifest(
        "crops",
        plan.key,
        source=asdict(source),
        channels=screen.channels,
        crop=screen.crop,
        aliases=screen.aliases,
        tables=screen.tables,
    )
    write_json(directory / MANIFEST, manifest)
