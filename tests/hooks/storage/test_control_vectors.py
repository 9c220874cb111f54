"""Directions as llama.cpp's control vectors. The gguf package is the reader and writer that they are checked with."""

import gguf
import numpy as np
import pytest
import torch

import lab
from tests import tiny


def write_with_gguf(file, tensors):
    writer = gguf.GGUFWriter(file, "controlvector")
    writer.add_string("controlvector.model_hint", "llama")
    for name, values in tensors.items():
        writer.add_tensor(name, values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def test_gguf_reads_each_vector_under_its_own_layer_number(model, tmp_path):
    direction = lab.Direction({1: tiny.vector(1), 2: tiny.vector(2)}, model, at="last_prompt")
    reader = gguf.GGUFReader(direction.save(tmp_path / "x.gguf"))
    assert reader.get_field("general.architecture").contents() == "controlvector"
    assert [tensor.name for tensor in reader.tensors] == ["direction.1", "direction.2"]
    for layer, tensor in enumerate(reader.tensors, start=1):
        assert tensor.tensor_type == gguf.GGMLQuantizationType.F32
        np.testing.assert_array_equal(tensor.data, tiny.vector(layer).numpy())
    assert lab.Direction.load(tmp_path / "x.gguf") == direction


def test_another_tools_file_is_read_as_llama_cpp_reads_it(model, tmp_path):
    tensors = {"direction.2": tiny.vector(0), "direction.1": tiny.vector(1), "direction.1.more": tiny.vector(2)}
    direction = lab.Direction.load(write_with_gguf(tmp_path / "happy.GGUF", tensors))
    assert list(direction) == [1, 2]
    assert torch.equal(direction[2], tiny.vector(0))
    assert torch.equal(direction[1], tiny.vector(1) + tiny.vector(2))
    direction.check(model)


@pytest.mark.parametrize(
    ("layer", "site", "message"), [(0, "residual", "cannot steer layer 0"), (1, "mlp", "steers the residual stream")]
)
def test_what_llama_cpp_cannot_apply_is_not_written(layer, site, message, tmp_path):
    with pytest.raises(lab.InputError, match=message):
        lab.Direction({layer: tiny.vector(0)}, site=site).save(tmp_path / "x.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"token_embd.weight": torch.ones(4, 4)}, "not a control vector: it has a tensor named token_embd"),
        ({"direction.0": torch.ones(4)}, "direction.0, which llama.cpp refuses"),
        ({"direction.1": torch.ones(4).half()}, "is F16"),
        ({"direction.1": torch.ones(2, 4)}, r"shape \[2, 4\]"),
        ({"direction.1": torch.ones(4), "direction.2": torch.ones(5)}, "same width"),
        ({}, "one or more layers"),
    ],
)
def test_a_gguf_file_that_is_no_control_vector_is_refused(tensors, message, tmp_path):
    with pytest.raises(lab.InputError, match=message):
        lab.Direction.load(write_with_gguf(tmp_path / "x.gguf", tensors))


def test_a_file_that_is_cut_off_anywhere_is_refused(tmp_path):
    whole = lab.Direction({1: tiny.vector(1)}).save(tmp_path / "x.gguf").read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / "cut.gguf").write_bytes(whole[:length])
        with pytest.raises(lab.InputError, match=r"cut\.gguf"):
            lab.Direction.load(tmp_path / "cut.gguf")
