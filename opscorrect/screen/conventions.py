"""How each pipeline names its images and masks. `io/layouts.py` has the names of its tables and columns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Convention:
    """The file names of one pipeline, as patterns of `io/patterns.py`.

    Attributes
    ----------
    name
        The pipeline's name. Its first word, in lower case, is the value of `--layout`.
    images
        Patterns of the phenotype images. The first that matches any file is used.
    masks
        Patterns of the segmentation masks, in order of preference.
    stores
        Patterns that select the phenotype plates among several OME-Zarr plates.
    axes
        The axes of image files that declare none.
    """

    name: str
    images: tuple[str, ...] = ()
    masks: tuple[str, ...] = ()
    stores: tuple[str, ...] = ()
    axes: str | None = None

    @property
    def layout_name(self) -> str:
        return self.name.split()[0].lower()


_WELL = r"{well:[A-Z]{1,2}\d{1,2}}"

CONVENTIONS = (
    Convention(
        "brieflow",
        images=(
            "phenotype/images/P-{plate}_W-{well}_T-{tile}__aligned.tif",
            "P-{plate}_W-{well}_T-{tile}__aligned.tif",
        ),
        masks=("P-{plate}_W-{well}_T-{tile}__cells.tif", "P-{plate}_W-{well}_T-{tile}__nuclei.tif"),
        stores=("phenotype/aligned_{plate}.zarr", "aligned_{plate}.zarr"),
        axes="CYX",
    ),
    Convention(
        "PERISCOPE",
        images=(
            "images_corrected_cropped/{plate}_{well}/Corr{channel}/Corr*_Site_{tile}.tif",
            "{plate}_{well}/Corr{channel}/Corr*_Site_{tile}.tif",
            "Plate_{plate}_Well_{well}_Site_{tile}_Corr{channel}.tif",
        ),
    ),
    Convention(
        "Funk 2022",
        images=("20X_{well}_*_Tile-{tile}.aligned.hdf", "20X_*_{well}_{channel}_Site-{tile}.tif"),
        masks=("20X_{well}_Tile-{tile}.cells.tif",),
    ),
    Convention(
        "Feldman",
        images=(
            "*X_{well}_Tile-{tile}.phenotype_aligned.tif",
            "*X_*_{well}_Tile-{tile}.phenotype.tif",
            "*X_{well}_Tile-{tile}.phenotype.tif",
            "*X_{well}_Tile-{tile}.*.tif",
        ),
        masks=("*X_{well}_Tile-{tile}.cells.tif", "*X_{well}_Tile-{tile}.nuclei.tif"),
    ),
    Convention(
        "Harmony",
        images=(
            r"{well:r\d+c\d+}f{tile}p{z}-ch{channel:\d+}sk*.tif",
            r"{well:r\d+c\d+}f{tile}p{z}-ch{channel:\d+}t{time:\d+}.tif",
        ),
    ),
    Convention("MetaXpress", images=(r"*_{well}_s{tile}_w{channel:\d}*.tif",)),
    Convention("Micro-Manager", images=("*MMStack_{well}-Site_{tile}.tif", "*MMStack_Pos{tile}.tif")),
    Convention(
        "generic",
        images=("{well}_s{tile}.tif", "{well}_s{tile}_w{channel}.tif", f"{_WELL}.tif"),
        masks=("{well}_s{tile}_mask.tif",),
    ),
)
