"""The bytes of an export's weight files."""

import torch
from safetensors import safe_open

from megatron_opdv.checkpoint.export_weights import save_reproducibly


def test_the_same_weights_give_the_same_bytes(tmp_path):
    tensors = {"größe.weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2, dtype=torch.bfloat16)}
    metadata = {"format": "pt", "opdv_split": "90,10", "third": ""}
    paths = [tmp_path / f"{number}.safetensors" for number in range(20)]
    for path in paths:
        save_reproducibly(tensors, path, metadata)

    assert len({path.read_bytes() for path in paths}) == 1
    with safe_open(paths[0], "pt") as file:
        assert file.metadata() == metadata
        assert all(torch.equal(file.get_tensor(name), tensor) for name, tensor in tensors.items())
