import numpy as np
import pytest
import torch
from scipy import ndimage

from opscorrect.model.bands import BandFeatures, list_band_names
from opscorrect.model.features import EngineeredFeatures, list_feature_names, make_pixel_grid
from opscorrect.model.texture import TextureFeatures


def measure_named_features(*channels, extractor=EngineeredFeatures, list_names=list_feature_names):
    values = extractor(len(channels), 32)(torch.stack(channels).view(1, -1, 32, 32))[0]
    return dict(zip(list_names("abc"[: len(channels)]), values.tolist(), strict=True))


@pytest.mark.parametrize("extractor", [EngineeredFeatures, TextureFeatures, BandFeatures])
@pytest.mark.parametrize(("channel_count", "size"), [(3, 21), (1, 8), (9, 48)])
def test_features_are_invariant_to_flips_and_rotations(extractor, channel_count, size):
    crops = torch.rand(5, channel_count, size, size, generator=torch.Generator().manual_seed(0))
    module = extractor(channel_count, size)
    expected = module(crops)
    assert expected.shape == (5, module.feature_count)
    for transformed in (crops.flip(2), crops.transpose(2, 3), crops.rot90(1, (2, 3))):
        torch.testing.assert_close(module(transformed.contiguous()), expected, atol=1e-3, rtol=0)


def test_engineered_features_match_their_names():
    y, x = make_pixel_grid(32)
    distances = (y**2 + x**2, 3 * y**2 + x**2 / 3, (y - 0.3) ** 2 + x**2)
    disk, ellipse, shifted = (torch.exp(-distance / 0.08) for distance in distances)
    features = measure_named_features(disk, ellipse, shifted)
    assert features["a_elongation_outer"] < 0.01 < 0.5 < features["b_elongation_outer"]
    assert features["a_offset_outer"] < 0.01 < 0.2 < features["c_offset_outer"]
    assert features["a_intensity_ring0"] > 0.8 > 0.01 > features["a_intensity_ring6"]
    features = measure_named_features(disk, 1 - disk, 1 + 0.5 * (-1.0) ** torch.arange(1024))
    assert features["a_b_correlation_inner"] == pytest.approx(-1, abs=1e-3)
    assert features["c_fine_texture_ring3"] > 3 * features["a_fine_texture_ring3"]


def test_band_features_match_their_names():
    spots = (torch.rand(32, 32, generator=torch.Generator().manual_seed(0)) < 0.03).float() + 1
    features = measure_named_features(spots, 3 - spots, 2 * spots, extractor=BandFeatures, list_names=list_band_names)
    assert features["a_band1_skew"] > 2
    assert features["b_band1_skew"] == pytest.approx(-features["a_band1_skew"], abs=1e-2)
    assert features["c_band2_energy"] - features["a_band2_energy"] == pytest.approx(np.log(4), abs=1e-2)
    assert features["a_band1_b_band1_correlation"] == pytest.approx(-1, abs=1e-3)
    assert features["a_band1_magnitude_b_band1_magnitude_correlation"] == pytest.approx(1, abs=1e-3)
    core = ndimage.gaussian_filter(spots.numpy(), 0.6)[11:21, 11:21]
    assert features["a_percentile98_core"] == pytest.approx(np.percentile(core, 98, method="nearest"), abs=1e-3)
