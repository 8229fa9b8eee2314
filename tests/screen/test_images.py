import json
import struct
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import tifffile
from toy import Toy, ingest, write_bare

import opscorrect as oc

PLAIN = "tiles/{plate}/{well}_s{tile}.tif"


def one_tile(channels=3):
    toy = Toy.make(("1",), ("A1",), (0,), channels)
    toy.cells.to_csv("cells.csv", index=False)
    return toy


@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("metadata", [{}, None])
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_channel_axis_without_metadata(channels, last, metadata):
    toy = one_tile(channels)
    toy.write_tiffs(
        PLAIN, lambda path, a: tifffile.imwrite(path, np.moveaxis(a, 0, -1) if last else a, metadata=metadata)
    )
    toy.check(ingest())


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "lzw", "predictor": True},
        {"compression": "zlib", "tile": (64, 64)},
        {"byteorder": ">"},
        {"bigtiff": True},
        {"imagej": True},
        {"ome": True, "metadata": {"axes": "CYX"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("in_pieces", [False, True])
def test_kinds_of_tiff(options, in_pieces, monkeypatch):
    if in_pieces:
        monkeypatch.setattr("opscorrect.io.arrays.MAX_WHOLE_TIFF_BYTES", 0)
    toy = one_tile()
    toy.write_tiffs(PLAIN, partial(write_bare, **options))
    toy.check(ingest())


@pytest.mark.parametrize(("dtype", "stored"), [("i2", "i2"), ("u4", "f4"), ("f2", "f4"), ("f4", "f4"), ("f8", "f4")])
def test_pixel_types(dtype, stored):
    toy = one_tile()
    toy.images = {key: image.astype(dtype) for key, image in toy.images.items()}
    toy.write_tiffs(PLAIN)
    crops = ingest()
    toy.check(crops)
    assert crops.pixels.dtype == stored


@pytest.mark.parametrize(("version", "axes"), [("0.4", "tczyx"), ("0.4", "cyx"), ("0.5", "TCZYX"), ("0.5", "yxc")])
def test_zarr_axes_go_by_type(version, axes):
    toy = one_tile()
    toy.write_plates("p.zarr", version, axes, chunk=50)
    toy.check(ingest("p.zarr"))


def test_a_z_stack_is_projected_and_says_so_and_an_ambiguous_one_is_refused(run_command, run_failing_command):
    toy = one_tile()
    toy.write_tiffs(PLAIN, lambda path, a: write_bare(path, np.stack([a // 2, a])))
    assert "--axes" in run_failing_command("ingest", "--plates", "tiles")
    assert "2 z planes, projected by their maximum" in run_command(
        "ingest", "--plates", "tiles", "--axes", "zcyx", "--crop", 32
    )
    toy.check(oc.open_crops("crops"))


def test_channels_by_name_or_index_whatever_their_order_in_each_file(run_failing_command):
    toy = Toy.make(("1",), ("A1",))
    toy.cells.to_csv("cells.csv", index=False)

    def write(path, pixels):
        order = [0, 1, 2] if "s0" in path.name else [2, 0, 1]
        names = [["DNA", "actin", "ER"][index] for index in order]
        write_bare(path, pixels[order], ome=True, metadata={"axes": "CYX", "Channel": {"Name": names}})

    toy.write_tiffs(PLAIN, write)
    toy.check(ingest())
    toy.check(ingest(channels="er,DNA"), lambda crop: crop[[2, 0]])
    toy.check(ingest(channels=[1]), lambda crop: crop[[1]])
    assert "DNA, actin, ER" in run_failing_command("ingest", "--plates", "tiles", "--channels", "GFP")


def test_a_missing_channel_file_is_named(run_failing_command):
    toy = Toy.make()
    toy.write_tiffs("tiles/{plate}/{well}_s{tile}_w{channel}.tif")
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest())
    Path("tiles/2/B2_s1_w1.tif").unlink()
    assert "2/B2_s1_w0.tif has the channels ch0, ch2" in run_failing_command("ingest", "--plates", "tiles", "--force")


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_store_at_a_url(version, tmp_path, run_command):
    toy = Toy.make(("1",))
    toy.write_plates("p.zarr", version)
    toy.cells.to_csv("cells.csv", index=False)

    class Handler(SimpleHTTPRequestHandler):
        def list_directory(self, path):
            self.send_error(404)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = ("ingest", "--plates", f"http://127.0.0.1:{server.server_port}/p.zarr", "--cells", "cells.csv")
        try:
            run_command(*command, "--crop", 32)
            assert "up to date" in run_command(*command, "--crop", 32)
        finally:
            server.shutdown()
    toy.check(oc.open_crops("crops"))


def test_absurd_sizes_are_refused_from_the_header(run_failing_command):
    toy = one_tile(1)
    toy.write_tiffs(PLAIN, lambda path, a: write_bare(path, a[0], metadata=None))
    with tifffile.TiffFile("tiles/1/A1_s0.tif") as tiff:
        indices = [tiff.pages[0].tags[name].valueoffset for name in ("ImageWidth", "ImageLength")]
    with Path("tiles/1/A1_s0.tif").open("r+b") as file:
        for index in indices:
            file.seek(index)
            file.write(struct.pack("<I", 2_000_000_000))
    assert "A1_s0.tif declares" in run_failing_command("ingest", "--plates", "tiles")

    toy.write_plates("p.zarr")
    header = Path("p.zarr/A/1/0/0/zarr.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"shape": [1, 10**12, 10**12]}))
    assert "the limit is" in run_failing_command("ingest", "--plates", "p.zarr")


def test_neighbours_are_blanked_by_mask():
    toy = one_tile()
    toy.write_plates("p.zarr")
    crops = ingest("p.zarr", crop=80, size=80, mask_neighbours=True)
    row = crops.cells.index[crops.cells.label == 5][0]
    cell = next(toy.cells.query("label == 5").itertuples())
    source = toy.crop(cell, 80)
    others = ~np.isin(Toy(toy.cells, {k: m[None] for k, m in toy.masks.items()}, {}).crop(cell, 80)[0], (0, 5))
    assert others.any()
    np.testing.assert_array_equal(crops.pixels[row][:, ~others], source[:, ~others])
    assert (crops.pixels[row][:, others] == source.min((1, 2))[:, None]).all()


def test_crop_size_follows_masks_then_areas_then_spacing():
    toy = one_tile()
    toy.write_tiffs(PLAIN)
    assert "from the spacing" in oc.inspect(plates="tiles").summary["Crop"]
    toy.cells.assign(area=np.pi * 31**2).to_csv("cells.csv", index=False)
    assert oc.inspect(plates="tiles").summary["Crop"].startswith("100 pixels (from the column area")
    toy.write_tiffs("tiles/{plate}/{well}_s{tile}_mask.tif", planes=toy.masks)
    assert oc.inspect(plates="tiles").summary["Crop"].startswith("16 pixels (from the masks")


def test_planes_written_one_at_a_time_are_all_read_and_several_tiles_in_a_file_are_refused(run_failing_command):
    def write(path, pixels, **options):
        with tifffile.TiffWriter(path, **options) as file:
            for plane in pixels:
                file.write(plane)

    toy = one_tile()
    toy.write_tiffs(PLAIN, write)
    toy.check(ingest())
    toy.write_tiffs(PLAIN, partial(write, ome=True))
    assert "holds 3 images" in run_failing_command("ingest", "--plates", "tiles", "--force")


def test_a_stack_in_one_channels_file_is_not_taken_for_channels(run_failing_command):
    toy = one_tile()
    toy.write_tiffs("tiles/{well}_s{tile}_w{channel}.tif", lambda path, a: write_bare(path, np.stack([a // 2, a] * 2)))
    assert "--axes" in run_failing_command("ingest", "--plates", "tiles")
    toy.check(ingest(axes="ZYX"))


def test_ome_files_that_refer_to_each_other_give_each_channel_once():
    toy = one_tile()
    planes = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="A1_s0_w{c}.ome.tif">u{c}</UUID></TiffData>'
        for c in range(3)
    )
    sizes = 'SizeX="170" SizeY="150" SizeC="3" SizeZ="1" SizeT="1" DimensionOrder="XYCZT" Type="uint16"'

    def write(path, pixels):
        xml = f'<?xml version="1.0"?><OME UUID="u{path.name[7]}"><Image><Pixels {sizes}>{planes}</Pixels></Image></OME>'
        write_bare(path, pixels, description=xml, metadata=None, ome=False)

    toy.write_tiffs("tiles/{well}_s{tile}_w{channel}.ome.tif", write)
    assert tifffile.imread("tiles/A1_s0_w0.ome.tif").shape == (3, 150, 170)
    toy.check(ingest())
