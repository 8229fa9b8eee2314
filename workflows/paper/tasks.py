"""The data sets, each as labeled images from several environments."""

import gzip
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.outputs import compute_fingerprint, get_file_stamp, require_space
from opscorrect.progress import map_in_threads

TRAIN, VALIDATION, TEST = range(3)
_UNUSED = -1
_VALIDATION_SHARE = 0.2
_TEST_HOSPITAL = 2
_OUT_OF_DISTRIBUTION_VALIDATION_HOSPITAL = 1  # Not used here.


@dataclass(frozen=True)
class Task:
    """`pixels` is (image, RGB, y, x) uint8. `env` is ignored for a test image."""

    pixels: np.ndarray
    label: np.ndarray
    env: np.ndarray
    split: np.ndarray

    def get_rows(self, split: int) -> np.ndarray:
        return np.flatnonzero(self.split == split)

    @property
    def training_envs(self) -> list[int]:
        return np.unique(self.env[self.split == TRAIN]).tolist()

    def hold_out_env(self, env: int) -> "Task":
        """Replace the test set with the training environment `env`."""
        return replace(self, split=np.where(self.split == TEST, _UNUSED, np.where(self.env == env, TEST, self.split)))


def _draw_split(is_test: np.ndarray, seed: int) -> np.ndarray:
    candidates = np.random.default_rng([seed, 1]).permutation(np.flatnonzero(~is_test))
    split = np.where(is_test, TEST, TRAIN)
    split[candidates[: round(_VALIDATION_SHARE * len(candidates))]] = VALIDATION
    return split


def _read_idx_file(directory: Path, name: str) -> np.ndarray:
    path = directory / name if (directory / name).is_file() else directory / f"{name}.gz"
    with wrap_read_errors(path, "--mnist must hold MNIST's four idx files, plain or gzipped."):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


class ColoredMNIST:
    """A digit's color determines its label in both training environments. The test digits are white."""

    def __init__(self, directory: Path) -> None:
        images = [_read_idx_file(directory, f"{name}-images-idx3-ubyte") for name in ("train", "t10k")]
        labels = [_read_idx_file(directory, f"{name}-labels-idx1-ubyte") for name in ("train", "t10k")]
        if list(map(len, images)) != list(map(len, labels)):
            raise InputError(f"The numbers of images and labels in {directory} differ. Download MNIST again.")
        self.digits = np.pad(np.concatenate(images), [(0, 0), (2, 2), (2, 2)])
        self.label = np.concatenate(labels)
        self.is_test = np.arange(len(self.label)) >= len(labels[0])
        self.key = compute_fingerprint("cmnist", self.label.tolist(), self.digits.sum((1, 2)).tolist())

    def create_task(self, seed: int) -> Task:
        env = np.random.default_rng(seed).integers(2, size=len(self.label))
        y = self.label.astype(np.float32)
        increasing = y / 10
        decreasing = (9 - y) / 10
        constant = np.ones_like(y)
        color = np.where(
            env, np.stack([decreasing, constant, decreasing]), np.stack([constant, increasing, increasing])
        )
        color = np.where(self.is_test, 1, color).T
        pixels = np.empty((len(y), 3, *self.digits.shape[1:]), np.uint8)
        for channel in range(3):
            pixels[:, channel] = np.rint(self.digits * color[:, channel, None, None])
        return Task(pixels, self.label.astype(np.int64), env, _draw_split(self.is_test, seed))


class ImageFiles:
    """Image files, decoded once into `cache_directory`.

    `table` has the columns `path`, `label`, `env` and `is_test`, and `split` if the data set prescribes one.
    """

    def __init__(self, table: pd.DataFrame, size: int, cache_directory: Path) -> None:
        missing_paths = [path for path in table["path"] if not path.is_file()]
        if missing_paths:
            raise InputError(f"Images are missing: {format_names(missing_paths, 3)}. Unpack the data set again.")
        if table.loc[~table["is_test"], "env"].nunique() < 2 or not table["is_test"].any():
            raise InputError("The data set needs images of the test environment and of two others.")
        stamp = compute_fingerprint([(path.parts[-3:], get_file_stamp(path)) for path in table["path"]], size)
        self.table = table.drop(columns="path")
        self.path = cache_directory / f"pixels-{stamp}.npy"
        self.key = compute_fingerprint(stamp, self.table.to_dict("list"))
        if not self.path.exists():
            self._decode_images(table["path"].tolist(), size)

    def _decode_images(self, paths: Sequence[Path], size: int) -> None:
        require_space(self.path, len(paths) * 3 * size**2)
        temporary_path = self.path.with_suffix(".writing")
        pixels = np.lib.format.open_memmap(temporary_path, "w+", np.uint8, (len(paths), 3, size, size))

        def decode_image(row: int) -> None:
            with wrap_read_errors(paths[row]), Image.open(paths[row]) as image:
                resized = image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)
            pixels[row] = np.asarray(resized).transpose(2, 0, 1)

        map_in_threads("Decoding", decode_image, range(len(paths)))
        pixels.flush()
        temporary_path.replace(self.path)

    def create_task(self, seed: int) -> Task:
        table = self.table
        label, env = (pd.factorize(table[name], sort=True)[0] for name in ("label", "env"))
        split = table["split"].to_numpy() if "split" in table else _draw_split(table["is_test"].to_numpy(), seed)
        return Task(np.load(self.path, mmap_mode="r"), label, env, split)


TaskSource = ColoredMNIST | ImageFiles


def list_camelyon17_images(directory: Path) -> pd.DataFrame:
    """List WILDS's `camelyon17_v1.0` with its official split. Validation is within the three training hospitals."""
    with wrap_read_errors(directory / "metadata.csv", "--data must be the directory camelyon17_v1.0."):
        table = pd.read_csv(directory / "metadata.csv", dtype={"patient": str})
        table = table[table["center"] != _OUT_OF_DISTRIBUTION_VALIDATION_HOSPITAL]
        slides = "patient_" + table["patient"] + "_node_" + table["node"].astype(str)
        patches = zip(slides, table["x_coord"], table["y_coord"], strict=True)
        paths = [directory / "patches" / slide / f"patch_{slide}_x_{x}_y_{y}.png" for slide, x, y in patches]
        is_test = table["center"] == _TEST_HOSPITAL
        split = np.where(is_test, TEST, table["split"].map({0: TRAIN, 1: VALIDATION}).astype(int))
        columns = {"path": paths, "label": table["tumor"], "env": table["center"], "is_test": is_test, "split": split}
        return pd.DataFrame(columns)


def list_domain_images(directory: Path, test_env: str | None) -> pd.DataFrame:
    """List the files `domain/class/image`, as DomainBed unpacks PACS and VLCS."""
    paths = [
        path
        for path in sorted(directory.glob("*/*/*"))
        if path.suffix.lower() in (".jpg", ".jpeg", ".png") and not path.name.startswith(".")
    ]
    if not paths:
        raise InputError(f"{directory} has no images at domain/class/image. Set --data to the parent of the domains.")
    env = [path.parent.parent.name for path in paths]
    if test_env not in env:
        raise InputError(f"--test-env must name the domain to test on: {format_names(sorted(set(env)))}.")
    label = [path.parent.name for path in paths]
    return pd.DataFrame({"path": paths, "label": label, "env": env, "is_test": [name == test_env for name in env]})
