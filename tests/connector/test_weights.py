import json

import pytest
import torch
from safetensors.torch import save_file

from kvrail.connector.weights import weights_digest


def checkpoint(folder, shards=1, **changed):
    folder.mkdir()
    tensors = {f"w{n}": torch.arange(2000.0) + n for n in range(6)} | changed
    files = {name: f"part-{n % shards}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({k: v for k, v in tensors.items() if files[k] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return weights_digest(str(folder), None, None)


def test_the_digest_follows_the_weights_and_not_their_files(tmp_path):
    original = checkpoint(tmp_path / "a")
    assert original == checkpoint(tmp_path / "b", shards=3) is not None
    assert original != checkpoint(tmp_path / "c", w4=torch.arange(2000.0) + 4.001)
    assert original != checkpoint(tmp_path / "d", w4=(torch.arange(2000.0) + 4).half())


def test_other_formats_are_sampled_as_plain_bytes(tmp_path):
    digests = set()
    for fill in (b"a", b"b"):
        (tmp_path / "pytorch_model.bin").write_bytes(fill * 10_000)
        digests.add(weights_digest(str(tmp_path), None, None))
    assert len(digests - {None}) == 2


@pytest.mark.parametrize(
    "content", [b"", b"\xff" * 64, b"\x02" + bytes(7) + b"[]", b"\x07" + bytes(7) + b'{"a":1}']
)
def test_weights_that_cannot_be_read_have_no_digest(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    assert weights_digest(str(tmp_path), None, None) is None
