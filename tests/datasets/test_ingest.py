import errno
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import zarr
from skimage.transform import resize
from toy import Toy, ingest, write_bare, write_group

import opscorrect as oc
from opscorrect.io.arrays import Array

COMMAND = ("ingest", "--plates", "tiles", "--crop", 32)


@pytest.fixture
def reads(monkeypatch):
    """How often each file's pixels were read."""
    counts, read = Counter(), Array.read

    def counted(array, *arguments):
        counts[array.path] += 1
        return read(array, *arguments)

    monkeypatch.setattr(Array, "read", counted)
    return counts


@pytest.mark.parametrize(("crop", "size"), [(36, 16), (33, 32), (20, 32)])
def test_resizing_matches_scikit_image(crop, size):
    toy = Toy.make(("1",), ("A1",), (0,)).write_plain()
    crops = ingest(crop=crop, size=size)
    for cell in crops.cells.astype({"tile": int}).itertuples():
        expected = resize(toy.crop(cell, crop), (3, size, size), preserve_range=True)
        np.testing.assert_allclose(crops.pixels[cell.Index], expected, atol=0.51)


def test_each_tile_is_read_once(reads):
    Toy.make().write_plain()
    ingest()
    assert list(reads.values()) == [1] * 8


def test_cells_on_block_borders_come_out_whole(monkeypatch, reads):
    monkeypatch.setattr("opscorrect.datasets.extraction.BLOCK_SIZE", 64)
    monkeypatch.setattr("opscorrect.screen.masks.BLOCK_SIZE", 64)
    toy = Toy.make(("1",))
    toy.write_plates("p.zarr", chunk=32)
    toy.cells.drop(columns=["y", "x"]).to_csv("cells.csv")
    toy.check(ingest("p.zarr"))
    assert min(reads.values()) > 3


def test_crops_print_as_one_line():
    Toy.make().write_plain()
    crops = ingest()
    count, channel_count, size, _ = crops.pixels.shape
    assert repr(crops) == f"<Crops: {count} cells of {channel_count} x {size} x {size} values, from {crops.path}>"


def test_pixels_index_like_an_array():
    Toy.make().write_plain()
    pixels = ingest().pixels
    whole = np.asarray(pixels)
    for index in (3, -1, slice(2, 9, 3), [5, 1], (4, 1), (slice(None), 0, 3), (..., 2), whole[:, 0, 0, 0] > 2000):
        np.testing.assert_array_equal(pixels[index], whole[index])
    assert (pixels.shape, pixels.dtype) == (whole.shape, whole.dtype)


def test_the_cache_is_reused_only_if_nothing_differs(run_command, run_failing_command, reads):
    toy = Toy.make().write_plain()
    run_command(*COMMAND)
    reads.clear()
    assert "already up to date" in run_command(*COMMAND)
    assert not reads
    for other in (("--size", 16), ("--channels", "0,1"), ("--query", "label > 1")):
        assert "--force" in run_failing_command(*COMMAND, *other)
    toy.cells.assign(gene=toy.cells.gene.mask(toy.cells.index == 5, "OTHER")).to_csv("cells.csv")
    assert "--force" in run_failing_command(*COMMAND)
    toy.check(oc.open_crops("crops"))

    toy.cells.to_csv("cells.csv")
    toy.images["2", "A1", 1] += 1
    write_bare("tiles/2/A1_s1.tif", toy.images["2", "A1", 1])
    assert "--force" in run_failing_command(*COMMAND)
    run_command(*COMMAND, "--force")
    toy.check(oc.open_crops("crops"))


def test_a_rewritten_chunk_is_noticed(run_command, run_failing_command):
    toy = Toy.make(("1",))
    toy.write_plates("tiles/p.zarr")
    toy.cells.to_csv("cells.csv")
    run_command(*COMMAND)
    zarr.open_array("tiles/p.zarr/A/1/0/0")[0, 0, 0] = 7
    assert "other inputs" in run_failing_command(*COMMAND)


@pytest.mark.parametrize("kind", ["raw tiff", "compressed tiff", "chunk"])
def test_a_damaged_file_is_named_and_the_work_continues(run_command, run_failing_command, reads, kind):
    toy = Toy.make()
    toy.cells.to_csv("cells.csv")
    if kind == "chunk":
        toy.write_plates("tiles/{plate}.zarr", mask=None)
        damaged = Path("tiles/2.zarr/B/2/1/0/c/1/0/0")
    else:
        options = {"compression": "zlib" if kind == "compressed tiff" else None, "planarconfig": "separate"}
        toy.write_tiffs("tiles/{plate}/{well}_s{tile}.tif", lambda path, a: write_bare(path, a, **options))
        damaged = Path("tiles/2/B2_s1.tif")
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[: len(whole) // 2])
    assert str(damaged) in run_failing_command(*COMMAND)
    assert not Path("crops").exists()

    finished = set(reads) - {path for path in reads if "2/B2_s1" in path or "2.zarr/B/2/1" in path}
    reads.clear()
    damaged.write_bytes(whole)
    assert "Continued from" in run_command(*COMMAND)
    assert finished
    assert not finished & set(reads)
    toy.check(oc.open_crops("crops"))
    assert not Path("crops.partial").exists()


def test_a_full_disk_is_named_and_pixels_that_never_reached_it_are_cut_again(
    run_command, run_failing_command, monkeypatch
):
    toy = Toy.make().write_plain()
    room, write = iter(range(50)), os.pwrite

    def until_full(*arguments):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", until_full)
        assert "crops: No space left on device" in run_failing_command(*COMMAND)
    with next(Path("crops.partial").glob("*/pixels.npy")).open("r+b") as file:
        file.seek(1000)
        file.write(bytes(100_000))
    run_command(*COMMAND)
    toy.check(oc.open_crops("crops"))


def test_a_sparse_well_of_65536_pixels_ingests_in_under_2_gib():
    write_group("p.zarr", "0.5", plate={"wells": [{"path": "A/1"}]})
    write_group("p.zarr/A/1", "0.5", well={"images": [{"path": "0"}]})
    axes = [{"name": "C", "type": "channel"}, {"name": "Y", "type": "space"}, {"name": "X", "type": "space"}]
    write_group("p.zarr/A/1/0", "0.5", multiscales=[{"axes": axes, "datasets": [{"path": "0"}]}])
    shape = (6, 65536, 65536)
    well = zarr.create_array("p.zarr/A/1/0/0", shape=shape, dtype="f4", chunks=(1, 512, 512), shards=(1, 4096, 4096))
    centers = [(16, 16), (4090, 4090), (4096, 4096), (8180, 8180), (32768, 100), (65520, 65520)]
    rng = np.random.default_rng(0)
    for y, x in centers:
        well[:, y - 16 : y + 16, x - 16 : x + 16] = rng.normal(size=(6, 32, 32))
    pd.DataFrame(centers, columns=["y", "x"]).to_csv("cells.csv")
    program = (
        "import opscorrect as oc, pathlib; oc.ingest(plates='p.zarr', crop=32);"
        "print(pathlib.Path('/proc/self/status').read_text().split('VmHWM:')[1].split()[0])"
    )
    if sys.platform != "linux":
        pytest.skip("The peak is read from /proc")
    peak_kib = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert peak_kib < 2 * 2**20
    crops = oc.open_crops("crops")
    assert len(crops.cells) == len(centers)
    for row, (y, x) in enumerate(crops.cells[["y", "x"]].to_numpy(int)):
        np.testing.assert_array_equal(crops.pixels[row], well[:, y - 16 : y + 16, x - 16 : x + 16])


def test_crops_with_nan_are_listed():
    toy = Toy.make(("1",), ("A1",), (0,))
    image = toy.images["1", "A1", 0] = toy.images["1", "A1", 0].astype(np.float32)
    image[1, int(toy.cells.y[0]) - 10, int(toy.cells.x[0]) - 10] = np.nan
    toy.write_plain()
    assert ingest().left_out[["label", "reason"]].to_numpy().tolist() == [[1, "not_finite"]]
