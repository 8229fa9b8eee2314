"""Images are matched by what they declare, and centers are checked against masks."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from skimage.transform import resize
from tables import write_table_variant
from toy import Toy, ingest, write_group, write_image

import opscorrect as oc

STAINS = np.array(["DNA", "tubulin", "actin"])


def write_ome(path, pixels, names=STAINS, pixel_size=0.5):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    metadata = {
        "axes": "CYX",
        "Channel": {"Name": list(names)},
        "PhysicalSizeX": pixel_size,
        "PhysicalSizeY": pixel_size,
    }
    tifffile.imwrite(path, pixels, ome=True, photometric="minisblack", metadata=metadata)


@pytest.mark.parametrize("seed", range(12))
def test_random_variations_of_one_screen_give_the_same_crops_and_labels(seed):
    rng = np.random.default_rng(seed)
    toy = Toy.make()
    # The first plate sets the type of the screen.
    plate_types = {"1": np.uint16, "2": rng.choice([np.uint16, np.int32, np.float32])}
    divisor = rng.choice([1, 4095, 65535]) if plate_types["2"] is np.float32 else 1
    well_names = [{"A1": "A1", "B2": "B2"}, {"A1": "A01", "B2": "B02"}][rng.integers(2)]
    mask_step = rng.choice([0, 1, 2])
    for (plate, well, tile), image in toy.images.items():
        stem = f"tiles/{plate}/{well_names[well]}_s{tile}"
        order = rng.permutation(3)
        pixels = (image / (divisor if plate == "2" else 1)).astype(plate_types[plate])
        write_ome(f"{stem}.tif", pixels[order], STAINS[order])
        if mask_step:
            tifffile.imwrite(
                f"{stem}_mask.tif", toy.masks[plate, well, tile][::mask_step, ::mask_step].astype(np.uint16)
            )
    write_table_variant(toy.cells.sample(frac=1, random_state=seed), "cells", rng)
    crops = ingest(channels=list(STAINS))
    assert len(crops.cells) == len(toy.cells)
    expected = toy.cells.set_index(["plate", "well", "tile", "label"], drop=False)
    for row, cell in enumerate(crops.cells.itertuples()):
        source = expected.loc[cell.plate, cell.well.replace("0", ""), int(cell.tile), cell.label]
        assert (cell.gene, cell.guide) == (source.gene, source.guide)
        np.testing.assert_allclose(crops.pixels[row], toy.crop(source), rtol=1e-5)


def test_plates_with_different_pixel_sizes_give_crops_of_one_physical_area():
    toy = Toy.make(plates=("1",))
    for (_, well, tile), image in toy.images.items():
        smooth = resize(image[:, ::10, ::10], image.shape, preserve_range=True).astype(np.uint16)
        write_ome(f"tiles/1/{well}_s{tile}.tif", smooth)
        write_ome(f"tiles/2/{well}_s{tile}.tif", smooth.repeat(2, 1).repeat(2, 2), pixel_size=0.25)
    fine_cells = toy.cells.assign(plate="2", y=2 * toy.cells.y, x=2 * toy.cells.x)
    toy.cells.merge(fine_cells, how="outer").to_csv("cells.csv", index=False)
    crops = ingest(pixel_size=0.5)
    rows = crops.cells.sort_values(["plate", "well", "tile", "label"]).index.to_numpy().reshape(2, -1)
    assert np.corrcoef(crops.pixels[rows[0]].ravel(), crops.pixels[rows[1]].ravel())[0, 1] > 0.99


def test_channel_names_name_the_channels_of_bare_files():
    toy = Toy.make().write_plain()
    crops = ingest(channel_names="DNA,tubulin,actin", channels="actin")
    assert crops.channels == ["actin"]
    toy.check(crops, lambda crop: crop[2:])
    with pytest.raises(oc.InputError, match="gives 2 names"):
        ingest(channel_names="DNA,tubulin")


def test_mask_and_derived_copy_beside_channel_files_are_not_stains():
    toy = Toy.make()
    toy.write_tiffs("tiles/{plate}/{well}_s{tile}_w{channel}.tif")
    toy.write_tiffs(
        "tiles/{plate}/{well}_s{tile}_w0_corrected.tif", planes={key: image[0] for key, image in toy.images.items()}
    )
    toy.write_tiffs("tiles/{plate}/{well}_s{tile}_mask.tif", planes=toy.masks)
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest())


def test_each_series_of_an_ome_tiff_gives_its_pixels():
    toy = Toy.make(plates=("1",), wells=("A1",), tiles=(0, 1, 2))
    Path("tiles").mkdir()
    with tifffile.TiffWriter("tiles/A1.ome.tif", ome=True) as writer:
        for image in toy.images.values():
            writer.write(image, photometric="minisblack", metadata={"axes": "CYX"})
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest(pattern="{well}.ome.tif"))


def test_wells_with_numeric_paths_are_read():
    toy = Toy.make(plates=("1",), wells=("B2",))
    plate = {"rows": [{"name": "A"}, {"name": "B"}], "columns": [{"name": "1"}, {"name": "2"}]}
    write_group(Path("1.zarr"), "0.4", plate=plate | {"wells": [{"path": "1/1", "rowIndex": 1, "columnIndex": 1}]})
    write_group(Path("1.zarr/1/1"), "0.4", well={"images": [{"path": "0"}, {"path": "1"}]})
    for (_, _, tile), image in toy.images.items():
        write_image(Path(f"1.zarr/1/1/{tile}"), image, "0.4")
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest("1.zarr"))


@pytest.mark.parametrize("error", ["units", "mask"])
def test_centers_that_miss_their_masks_are_refused(error):
    toy = Toy.make(tiles=range(4))
    if error == "units":
        toy.cells[["y", "x"]] *= 0.5
    else:
        toy.masks = Toy.make(tiles=range(4), seed=1).masks
    toy.write_plain()
    toy.write_tiffs("tiles/{plate}/{well}_s{tile}_mask.tif", planes=toy.masks)
    with pytest.raises(oc.InputError, match="mask"):
        ingest()
    assert not Path("crops").exists()


def test_z_planes_in_directories_are_projected():
    toy = Toy.make(plates=("1",), tiles=(1, 2), channels=1)
    for plane, divisor in ((1, 2), (2, 1), (3, 3)):
        planes = {key: image[0] // divisor for key, image in toy.images.items()}
        toy.write_tiffs(
            f"tiles/TimePoint_1/ZStep_{plane}/screen_{{well}}_s{{tile}}_w1.tif".replace(
                "{well}", "{well[0]}0{well[1]}"
            ),
            planes=planes,
        )
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest())


def test_new_plates_on_another_intensity_scale_are_embedded_as_the_training_plates():
    toy = Toy.make().write_plain()
    run = oc.train(plates="tiles", crop=32, steps=0)
    toy.write_tiffs(
        "floats/{plate}/{well}_s{tile}.tif",
        planes={key: np.float32(image / 65535) for key, image in toy.images.items()},
    )
    expected = oc.embed(run)
    actual = oc.embed(run, plates="floats", cells="cells.csv", out="floats.h5ad")
    np.testing.assert_allclose(actual[expected.obs_names].obsm["X_raw"], expected.obsm["X_raw"], atol=0.01)


def test_ngff_plates_with_different_channel_orders_are_matched_by_name():
    toy = Toy.make()
    toy.write_plates("plates/{plate}.zarr", version="0.4", mask=None)
    for (plate, well, tile), image in toy.images.items():
        order = [0, 1, 2] if plate == "1" else [2, 0, 1]
        group = zarr.open_group(f"plates/{plate}.zarr/{well[0]}/{well[1:]}/{tile}")
        group["0"][:] = image[order]
        group.attrs["omero"] = {"channels": [{"label": str(name)} for name in STAINS[order]]}
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest("plates", channels=list(STAINS)))


def test_each_file_of_a_multi_file_ome_tiff_gives_its_pixels():
    toy = Toy.make(plates=("1",), wells=("A1",), tiles=(0, 1, 2))
    images = "".join(
        f'<Image ID="Image:{tile}"><Pixels ID="Pixels:{tile}" DimensionOrder="XYCZT" Type="uint16" SizeX="170" '
        f'SizeY="150" SizeC="3" SizeZ="1" SizeT="1"><TiffData IFD="0" PlaneCount="3">'
        f'<UUID FileName="A1_s{tile}.ome.tif">urn:uuid:{tile}</UUID></TiffData></Pixels></Image>'
        for tile in range(3)
    )
    Path("tiles").mkdir()
    for (_, _, tile), image in toy.images.items():
        xml = f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{tile}">{images}</OME>'
        description = f'<?xml version="1.0" encoding="UTF-8"?>{xml}'
        path = f"tiles/A1_s{tile}.ome.tif"
        tifffile.imwrite(path, image, photometric="minisblack", description=description, metadata=None, ome=False)
    toy.cells.to_csv("cells.csv", index=False)
    toy.check(ingest())
