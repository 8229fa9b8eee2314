"""Short versions of the commands. Camelyon17, PACS and VLCS are drawn here, in their published layouts."""

import gzip
import shutil
from itertools import product
from pathlib import Path

import cmnist
import domains
import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from figures import decode_swaps
from fitting import Budget, Fit, assign_balancing_groups, train_method
from PIL import Image
from sklearn.metrics import homogeneity_score
from tasks import TEST, TRAIN, VALIDATION, ColoredMNIST, ImageFiles, list_camelyon17_images

PACS = ("art_painting", "cartoon", "photo", "sketch")
TINY = "--encoder three_convolutions --size 16 --batch-size 32 --jobs 1"


def invoke_command(command, arguments):
    return CliRunner().invoke(command.main, arguments.split(), catch_exceptions=False)


def compute_results(command, arguments):
    result = invoke_command(command, f"--out out {arguments}")
    assert result.exit_code == 0, result.output
    return pd.read_csv("out/results.csv")


@pytest.fixture(scope="module")
def digits(data):
    return ColoredMNIST(data / "mnist").create_task(0)


def test_digits_have_the_papers_colors(digits, data):
    gray = np.frombuffer(gzip.decompress((data / "mnist/train-images-idx3-ubyte.gz").read_bytes())[16:], "u1")
    for row, y in enumerate(digits.label[:50]):
        color = [(1, y / 10, y / 10), ((9 - y) / 10, 1, (9 - y) / 10)][digits.env[row]]
        expected = np.multiply.outer(color, gray.reshape(-1, 28, 28)[row])
        np.testing.assert_allclose(digits.pixels[row, :, 2:-2, 2:-2], expected, atol=0.51)
    assert list(digits.label[:5]) == [5, 0, 4, 1, 9]
    assert list(np.bincount(digits.split)) == [48_000, 12_000, 10_000]
    assert not np.ptp(digits.pixels[digits.get_rows(TEST)], axis=1).any()
    assert np.mean(digits.env == digits.label % 2) == pytest.approx(0.5, abs=0.01)


@pytest.mark.slow
def test_cmnist_needs_a_positive_alpha_and_resumes_from_stored_fits(data):
    Path("mnist").symlink_to(data / "mnist")
    arguments = "--mnist mnist --method scbd --alpha 0 --alpha 8 --seed 0 --steps 200 --batch-size 256"
    table = compute_results(cmnist, arguments)
    assert list(table) == ["method", "alpha", "selection", "seed", "val_accuracy", "test_accuracy"]
    fixed = table[table.selection == "fixed"].set_index(["method", "alpha"])
    assert fixed.val_accuracy["scbd", 0] > 0.97
    assert fixed.test_accuracy.drop(("scbd", 8)).max() < 0.7 < 0.85 < fixed.test_accuracy["scbd", 8]
    selected = table[table.method == "scbd"].set_index("selection").alpha
    assert (selected["validation"], selected["oracle"]) == (0, 8)
    assert all(np.ptp(Image.open(f"out/{name}.png")) for name in ("curve", "swap"))

    deleted, *remaining = sorted(Path("out/fits").glob("*.json"))
    stamps = [path.stat().st_mtime_ns for path in remaining]
    deleted.unlink()
    pd.testing.assert_frame_equal(compute_results(cmnist, arguments), table)
    assert [path.stat().st_mtime_ns for path in remaining] == stamps


@pytest.mark.slow
def test_swap_takes_shape_from_zc_and_color_from_zs(digits):
    originals, decoded = decode_swaps(
        digits, Fit("scbd", 8, 0), Budget("three_convolutions", 200, 256, 3e-3), torch.device("cpu")
    )
    redness = decoded[:, :, 0].mean((2, 3)) - decoded[:, :, 1].mean((2, 3))
    expected = originals[:, 0].mean((1, 2)) - originals[:, 1].mean((1, 2))
    assert np.corrcoef(redness.mean(0), expected)[0, 1] > 0.9
    assert redness.mean(0).std() > 3 * redness.mean(1).std()
    shapes = decoded.max(2)
    assert shapes.mean(1).var(0).sum() > shapes.mean(0).var(0).sum()


@pytest.mark.slow
def test_balancing_groups_share_a_color(digits):
    budget = Budget("three_convolutions", 150, 256, 3e-3)
    rows = digits.get_rows(TRAIN)
    groups = assign_balancing_groups(
        *train_method(digits, Fit("scbd", 0, 0), budget, torch.device("cpu"), with_style=True), digits
    )
    assert homogeneity_score(digits.label[rows], groups[rows]) > 0.5


def write_image(path, bright, seed, side=24):
    path.parent.mkdir(parents=True, exist_ok=True)
    noise = np.random.default_rng(seed).integers(60, size=(side, side, 3))
    Image.fromarray((noise + 150 * bright).astype("u1")).convert("L" if seed % 5 == 0 else "RGB").save(path)


def write_domains(names, classes=("dog", "house")):
    for seed, (domain, kind, number) in enumerate(product(names, classes, range(40))):
        path = Path("data", domain, kind, f"pic_{number:03}.{'png' if domain == 'sketch' else 'jpg'}")
        write_image(path, kind == classes[1], seed, 20 + number % 3)
    Path("data", names[0], classes[0], "._pic_000.jpg").write_text("A resource fork.")


@pytest.mark.slow
def test_pacs_has_every_rule_and_only_the_oracle_sees_the_test_domain():
    write_domains(PACS)
    arguments = (
        f"pacs --data data --test-env sketch --method coral --alpha auto --tune-seed 5 --seed 0 --steps 20 {TINY}"
    )
    table = compute_results(domains, arguments).set_index("selection")
    assert list(table.index) == ["validation", "auto", "leave_one_out", "oracle"]
    assert table.test_accuracy["oracle"] > 0.9
    trials = pd.read_csv("out/sweep.csv")
    assert (len(trials), set(trials.seed), set(table.seed)) == (8, {5}, {0})
    assert trials.left_out_accuracy.max() > 0.9

    for old, new in (("dog", "temporary"), ("house", "dog"), ("temporary", "house")):
        Path("data/sketch", old).rename(Path("data/sketch", new))
    relabeled = compute_results(domains, arguments).set_index("selection")
    pd.testing.assert_frame_equal(relabeled.iloc[:3, :-1], table.iloc[:3, :-1])
    np.testing.assert_allclose(relabeled.test_accuracy[:3], 1 - table.test_accuracy[:3], atol=1e-9)
    selection_columns = ["val_accuracy", "mixing", "left_out_accuracy"]
    pd.testing.assert_frame_equal(pd.read_csv("out/sweep.csv")[selection_columns], trials[selection_columns])


def write_camelyon():
    rows = []
    for number in range(100):
        center = number % 5
        tumor = number // 5 % 2
        patient = f"{20 * (number % 5) + 4:03}"
        rows.append((patient, 3, 32 * number, 640, tumor, center * 10, center, int(number >= 80)))
        name = f"patient_{patient}_node_3"
        write_image(Path(f"data/patches/{name}/patch_{name}_x_{32 * number}_y_640.png"), tumor, number, 96)
    columns = ["patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    pd.DataFrame(rows, columns=columns).to_csv("data/metadata.csv")


@pytest.mark.slow
def test_camelyon17_keeps_its_official_split_and_trains_a_densenet():
    write_camelyon()
    task = ImageFiles(list_camelyon17_images(Path("data")), 96, Path()).create_task(0)
    hospital = np.resize([0, 2, 3, 4], 80)
    assert list(task.split) == list(np.where(hospital == 2, TEST, np.where(np.arange(80) < 64, TRAIN, VALIDATION)))
    assert list(task.pixels.mean((1, 2, 3)) > 100) == list(task.label == 1)
    assert len(task.training_envs) == 3
    arguments = "camelyon17 --data data --method dann --alpha 1 --seed 0 --steps 1 --batch-size 32 --size 32"
    assert compute_results(domains, arguments).iloc[:, :4].to_numpy().tolist() == [["dann", 1, "fixed", 0]]


@pytest.mark.parametrize(
    ("arguments", "damage", "message"),
    [
        ("vlcs --test-env pascal", None, "Caltech101, LabelMe, SUN09, VOC2007"),
        ("vlcs --test-env SUN09", lambda: Path("data/LabelMe/car/pic_007.jpg").write_text("?"), "car/pic_007.jpg"),
        ("vlcs --test-env SUN09", lambda: [shutil.rmtree(f"data/{d}") for d in ("LabelMe", "VOC2007")], "two others"),
        ("vlcs --test-env SUN09 --seed 1 --tune-seed 1", None, "must not share a seed"),
        ("vlcs --test-env SUN09 --alpha -1", None, "neither auto nor a number"),
        ("camelyon17", None, "camelyon17_v1.0"),
    ],
)
def test_invalid_input_is_named_in_the_error(arguments, damage, message):
    write_domains(("Caltech101", "LabelMe", "SUN09", "VOC2007"), ("bird", "car"))
    if damage:
        damage()
    result = invoke_command(domains, f"{arguments} --data data --out out {TINY}")
    assert result.exit_code
    assert message in result.output
    assert not Path("out/results.csv").exists()
