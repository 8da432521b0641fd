"""Model copies with no checksums, and fingerprints that cover only a part of the weights."""

import pytest
from safetensors.torch import load_file, save_file

from megatron_opdv.checkpoint import model_copy
from megatron_opdv.checkpoint.folders import require_latest
from megatron_opdv.errors import UserError
from megatron_opdv.migrations.fingerprints import upgrade_fingerprint
from megatron_opdv.models.hub import find_model
from megatron_opdv.run.start import require_same_weights

pytestmark = pytest.mark.fast


def change_a_last_row(model, name):
    """Change one element of a tensor, where the quick part of a fingerprint does not look."""
    path = model / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    tensors[name].view(-1)[-1] += 1
    save_file(tensors, path)


def test_a_stored_quick_fingerprint_is_that_of_its_own_model_only(first_release, second_release):
    stored = require_latest(first_release / "run").identity["hf_model"]
    own = find_model(first_release / "model").fingerprint
    other = find_model(second_release / "model").fingerprint
    assert stored != own
    assert upgrade_fingerprint(stored, own) == own
    assert upgrade_fingerprint(stored, other) == stored
    assert upgrade_fingerprint(stored, None) == stored


@pytest.mark.parametrize("name", ["config.json", "untrained.safetensors", "tokenizer.json"])
def test_a_copy_without_checksums_is_verified_by_reading(first_release, name):
    copy = first_release / "run/model"
    model_copy.verify(copy)
    path = copy / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=f"{name} is missing or damaged"):
        model_copy.verify(copy)


@pytest.mark.parametrize(
    ("release", "name"),
    [("first_release", "run"), ("second_release", "full"), ("second_release", "adapters")],
)
def test_the_copy_tells_apart_models_that_the_stored_fingerprint_cannot(request, release, name):
    stored = request.getfixturevalue(release)
    checkpoint = require_latest(stored / name)
    source = find_model(stored / "model")
    require_same_weights(checkpoint, source, source.fingerprint)

    frozen = next(key for key, shape in source.shapes.items() if "vis" in key and len(shape) == 2)
    change_a_last_row(stored / "model", frozen)
    changed = find_model(stored / "model")
    assert upgrade_fingerprint(checkpoint.identity["hf_model"], changed.fingerprint) == changed.fingerprint
    with pytest.raises(UserError, match="has other weights than the run began with"):
        require_same_weights(checkpoint, changed, changed.fingerprint)
