"""SCALLOPS stores: stitched wells under `images/`, and their masks under `labels/` of another store."""

import re
from pathlib import Path

from opscorrect.errors import InputError, format_names
from opscorrect.io.images import ImageFile, ImageLocation
from opscorrect.io.ngff import get_store_stem, list_subgroups, read_attributes
from opscorrect.io.patterns import match_pattern
from opscorrect.paths import is_url, to_absolute_path
from opscorrect.screen.scan import DirectoryScan
from opscorrect.screen.source import NO_MASKS, Source

_WARPED_STORE = re.compile(r"iss-registered.*|pheno-to-iss-registered|pheno-registered-.+|spot-detect")
"""The workflow's outputs that are not in the coordinates of the segmented phenotype images."""
_SEQUENCING_STORE = re.compile(r"(^|[^a-z])(iss|sbs)([^a-z]|$)", re.IGNORECASE)
_SEGMENTATION_STORE = "segment"
_WELL = re.compile(r"[A-P]\d{1,2}")
_MASK_SUFFIXES = ("cell", "nuclei")


def detect(scan: DirectoryScan, source: Source) -> bool:
    if source.layout:
        return source.layout == "scallops" and bool(scan.stitched)
    return bool(scan.stitched) and not (source.pattern and scan.files)


def list_images(scan: DirectoryScan, source: Source) -> tuple[str, list[ImageLocation]]:
    label_stores = list_label_stores(scan, source)
    table_stems = {Path(path).stem for path in scan.tables}
    images = []
    for store in _select_image_stores(scan, source):
        # The labels in a warped store fit only the images in that store.
        is_warped = _is_warped(store)
        mask_stores = [other for other in label_stores if source.masks or (other == store or not _is_warped(other))]
        mask_stores.sort(key=lambda other: not (is_warped and other == store))
        for name in list_subgroups(f"{store}/images", source.anonymous):
            if source.pattern and not match_pattern(source.pattern, [name]):
                continue
            plate, well = _parse_image_name(name, mask_stores, table_stems, source)
            location = ImageLocation(
                (ImageFile("", f"{store}/images/{name}"),),
                (plate,) if plate else (),
                is_plate_declared=bool(plate),
                well=well,
                in_store=True,
                masks=_find_masks(f"{plate}-{well}" if plate else well, mask_stores, source),
            )
            images.append(location)
    if not images:
        problem = f"whose name matches --pattern {source.pattern}" if source.pattern else "under images/"
        raise InputError(f"{format_names(scan.stitched)} has no image {problem}. Check --plates and --pattern.")
    if source.masks not in (None, NO_MASKS) and not any(image.masks for image in images):
        raise InputError(
            f"--masks {source.masks} has no group labels/<plate>-<well>-cell for these images. Give the path of the "
            "segmentation store."
        )
    return "SCALLOPS stitched wells", images


def list_label_stores(scan: DirectoryScan, source: Source) -> list[str]:
    """Return the stores that may hold the masks, the segmentation store first."""
    if not scan.stitched or source.masks == NO_MASKS:
        return []
    if source.masks:
        return [source.masks if is_url(source.masks) else to_absolute_path(source.masks)]
    directories = {Path(store).parent for store in scan.stitched if not is_url(store)}
    stores = {str(path) for directory in directories for path in directory.glob("*.zarr")} | set(scan.label_stores)
    return sorted(stores, key=lambda store: (get_store_stem(store) != _SEGMENTATION_STORE, store))


def _is_warped(store: str) -> bool:
    return bool(_WARPED_STORE.fullmatch(get_store_stem(store)))


def _select_image_stores(scan: DirectoryScan, source: Source) -> list[str]:
    stores = [store for store in scan.stitched if not _is_warped(store)]
    if not stores and not set(scan.stitched) <= set(source.plates):
        raise InputError(
            f"{format_names(scan.stitched, 3)}: these images were registered to other coordinates than the cell "
            "table's. Add the store of stitched phenotype images to --plates."
        )
    phenotype_stores = [store for store in stores if not _SEQUENCING_STORE.search("/".join(Path(store).parts[-2:]))]
    return phenotype_stores or stores or scan.stitched


def _parse_image_name(name: str, mask_stores: list[str], table_stems: set[str], source: Source) -> tuple[str, str]:
    """Split `<plate>-<well>` or `<plate>-<well>-<round>` into plate and well. A plate's name may hold hyphens."""
    if source.pattern and "well" in (fields := match_pattern(source.pattern, [name])[name]):
        return fields.get("plate", ""), fields["well"]
    prefix, _, last_part = name.rpartition("-")
    plate, _, well = prefix.rpartition("-")
    if not prefix or name in table_stems or _find_masks(name, mask_stores, source):
        return prefix, last_part
    has_round = _WELL.fullmatch(well) and not _WELL.fullmatch(last_part)
    if has_round or prefix in table_stems or _find_masks(prefix, mask_stores, source):
        return plate, well
    return prefix, last_part


def _find_masks(name: str, stores: list[str], source: Source) -> tuple[str, ...]:
    for store in stores:
        groups = [f"{store}/labels/{name}-{suffix}" for suffix in _MASK_SUFFIXES]
        if masks := tuple(group for group in groups if read_attributes(group, source.anonymous) is not None):
            return masks
    return ()
