"""Choices and defaults that both the help text and the implementation use. It imports nothing, so --help is fast."""

LAYOUT_NAMES = (
    "brieflow",
    "periscope",
    "funk",
    "feldman",
    "harmony",
    "metaxpress",
    "micro-manager",
    "generic",
    "cellprofiler",
    "ome-zarr",
    "czi",
    "ngio",
    "scallops",
)
RECIPE_NAMES = ("default", "paper")
FILTER_ENCODER = "filters"
ENCODER_NAMES = (FILTER_ENCODER, "small", "resnet18", "resnet50", "densenet121")
SAMPLER_NAMES = ("epochs", "genes", "wells", "pid")
BASELINE_NAMES = (
    "features",
    "by_well",
    "tvn",
    "harmony",
    "projection",
    "vae",
    "ivae",
    "mcvae",
    "paper0",
    "paper1",
    "table",
)

DEFAULT_SIZE = 32
"""Side of the network's input, in pixels."""
DEFAULT_PAIR_COUNT = 6
MAX_DRAWN_PAIR_COUNT = 8
DEFAULT_DECODER_STEPS = {"cpu": 500, "cuda": 5000}

DEFAULT_OUTPUTS = {
    "demo": "demo",
    "inspect": "inspection",
    "ingest": "crops",
    "train": "run",
    "embed": "embeddings.h5ad",
    "evaluate": "report",
    "profiles": "profiles",
    "cluster": "clusters",
    "explore": "explore.html",
    "swap": "swap.png",
}
"""The default of `--out` for each command."""
