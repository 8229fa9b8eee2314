import hashlib
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from opscorrect.errors import InputError
from opscorrect.model.pretrained import load_pretrained_encoder

transformers = pytest.importorskip("transformers")

TRANSFORMER_SIZE = {"hidden_size": 8, "num_hidden_layers": 4, "num_attention_heads": 2}
ARCHITECTURES = {
    "dinov2": TRANSFORMER_SIZE,
    "vit": TRANSFORMER_SIZE | {"intermediate_size": 8},
    "resnet": {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4},
    "bert": TRANSFORMER_SIZE | {"intermediate_size": 8, "vocab_size": 8},
}


def save_model(architecture="dinov2"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **ARCHITECTURES[architecture])
    transformers.AutoModel.from_config(config).save_pretrained("model")
    return Path("model")


@pytest.mark.parametrize(("architecture", "channel_count"), [("dinov2", 1), ("dinov2", 5), ("vit", 4), ("resnet", 7)])
def test_features_depend_on_every_channel_and_not_on_other_cells(architecture, channel_count):
    encoder = load_pretrained_encoder(save_model(architecture), channel_count, 32).train()
    pixels = torch.rand(70, channel_count, 32, 32)
    features = encoder(pixels)
    assert features.shape == (70, encoder.feature_count)
    assert not features.requires_grad
    torch.testing.assert_close(encoder(pixels[-1:]), features[-1:], atol=1e-4, rtol=1e-4)
    for channel in range(channel_count):
        changed = pixels[:1].clone()
        changed[:, channel] += 1
        assert not torch.allclose(encoder(changed), features[:1], atol=1e-3)


def test_weights_digest_is_the_sha256_of_the_file():
    directory = save_model()
    expected = hashlib.sha256((directory / "model.safetensors").read_bytes()).hexdigest()
    assert load_pretrained_encoder(directory, 3, 32).weights_digest == expected


def test_pickled_weights_are_rejected():
    directory = save_model()
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        load_pretrained_encoder(directory, 3, 32)


def test_model_with_custom_code_is_rejected_without_importing_it():
    directory = save_model()
    (directory / "custom.py").write_text("open('imported', 'w').close()\n")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="cannot be used as an image encoder"):
        load_pretrained_encoder(directory, 3, 32)
    assert not Path("imported").exists()


def test_incomplete_weights_are_rejected():
    path = save_model() / "model.safetensors"
    weights = {name: value.clone() for name, value in load_file(path).items() if name != "layernorm.weight"}
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(InputError, match=r"no weights for layernorm\.weight"):
        load_pretrained_encoder(path.parent, 3, 32)


def test_text_model_is_rejected():
    with pytest.raises(InputError, match="cannot be used as an image encoder"):
        load_pretrained_encoder(save_model("bert"), 3, 32)


def test_missing_directory_is_named():
    with pytest.raises(InputError, match="no/such/model is not a directory"):
        load_pretrained_encoder("no/such/model", 3, 32)
