"""Our reader of safetensors files, held against the library."""

import struct

import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from mcore_bridge import BridgeError
from mcore_bridge.formats.safetensors import read_header
from tests.support.models import assert_same_bits, edit_tensors, read_tensors

ENTRY = '"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}'
SOUND = f"{{{ENTRY}}}"
FILES = {
    "sound": (SOUND.encode(), b"1"),
    "padded": (f" {SOUND}\n ".encode(), b"1"),
    "no tensors": (b"{}", b""),
    "null metadata": (f'{{"__metadata__":null,{ENTRY}}}'.encode(), b"1"),
    "an unknown field": (SOUND.replace('"dtype"', '"x":1,"dtype"').encode(), b"1"),
    "trailing bytes": (SOUND.encode(), b"12"),
    "bytes without tensors": (b"{}", b"1"),
    "cut short": (SOUND.encode(), b""),
    **{encoding: (SOUND.encode(encoding), b"1") for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-32")},
    "a number in the metadata": (f'{{"__metadata__":{{"step":1}},{ENTRY}}}'.encode(), b"1"),
    "a list as metadata": (f'{{"__metadata__":[],{ENTRY}}}'.encode(), b"1"),
    "float offsets": (SOUND.replace("[0,1]", "[0.0,1.0]").encode(), b"1"),
    "boolean offsets": (SOUND.replace("[0,1]", "[false,true]").encode(), b"1"),
    "a string as shape": (SOUND.replace("[1]", '""').encode(), b"1"),
    "a field twice": (SOUND.replace('"dtype"', '"dtype":"U8","dtype"').encode(), b"1"),
    "NaN": (SOUND.replace('"dtype"', '"x":NaN,"dtype"').encode(), b"1"),
    "half a byte": (SOUND.replace("U8", "F4").encode(), b"1"),
}
RARE = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2, torch.complex64)


def opens(read, error):
    try:
        read()
    except error:
        return False
    return True


@pytest.mark.parametrize("kind", FILES)
def test_it_takes_what_the_library_takes(tmp_path, kind):
    (header, data), path = FILES[kind], tmp_path / "model.safetensors"
    path.write_bytes(struct.pack("<Q", len(header)) + header + data)
    assert opens(lambda: read_header(path), BridgeError) == opens(lambda: safe_open(path, "pt"), SafetensorError)


def rare_tensors(first=1):
    return {str(dtype): torch.arange(first, first + 48, dtype=torch.uint8).view(3, 16).view(dtype) for dtype in RARE}


def test_rare_dtypes_are_carried_through_a_cast_and_compared(cli, tiny, tmp_path):
    model, source, rare = tiny("llama"), tmp_path / "state.safetensors", rare_tensors()
    save_file({f"llm.{name}": tensor for name, tensor in read_tensors(model).items()} | rare, source)
    cli.ok("convert", source, tmp_path / "out", "--model", model, "--torch_dtype", "float32")
    assert_same_bits(load_file(written := tmp_path / "out/outside_model/tensors.safetensors"), rare)
    save_file(rare_tensors(2), other := tmp_path / "other.safetensors")
    assert cli("verify", written, other, "--json").json["differences"].keys() == rare.keys()


def test_a_cast_widens_the_fnuz_types_as_torch_and_leaves_complex_numbers(cli, own, tmp_path):
    dtypes = {"model.norm.weight": torch.float8_e4m3fnuz, "lm_head.weight": torch.float8_e5m2fnuz}
    dtypes["model.embed_tokens.weight"] = torch.complex64
    edit_tensors(model := own("llama"), lambda ts: ts.update({name: ts[name].to(to) for name, to in dtypes.items()}))
    cli.ok("convert", model, tmp_path / "mcore")
    cli.ok("convert", tmp_path / "mcore", tmp_path / "out", "--torch_dtype", "float32")
    assert_same_bits(tmp_path / "out", {n: t if t.is_complex() else t.float() for n, t in read_tensors(model).items()})
