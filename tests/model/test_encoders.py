import pytest
import torch

from opscorrect.model.encoders import ENCODERS


@pytest.mark.parametrize(
    ("name", "width", "published"),
    [("resnet18", 512, 11_689_512), ("resnet50", 2048, 25_557_032), ("densenet121", 1024, 7_978_856)],
)
def test_parameter_counts_match_published_values(name, width, published):
    """The published counts are for three channels and a 1,000-way classifier."""
    backbone = ENCODERS[name](3, 32)
    assert sum(weights.numel() for weights in backbone.parameters()) + 1000 * (width + 1) == published


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize(("channels", "size"), [(1, 8), (7, 37)])
def test_encoders_accept_any_channel_count_and_size(name, channels, size):
    backbone = ENCODERS[name](channels, size)
    assert backbone(torch.rand(2, channels, size, size)).shape == (2, backbone.feature_count)
