"""Small files that would take gigabytes, hours or the whole process are refused in little memory."""

import os
import pickle
import random
import struct
import tracemalloc
import zlib
from collections import OrderedDict

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fuzz.targets import TARGETS
from mcore_bridge import BridgeError
from mcore_bridge.formats import safetensors
from mcore_bridge.formats.checksum import Checksum, Claim
from mcore_bridge.formats.files import read_json
from mcore_bridge.formats.pickles import archive_reader, inert
from mcore_bridge.formats.torch_dist.reader import open_torch_dist

DEEP_TUPLE = b")" + b"\x85" * 200_000
DOUBLING_TUPLE = b")" + b"2\x86" * 60
HOSTILE_PICKLES = {
    "a deep tuple": (DEEP_TUPLE, "nested past the limit"),
    "a deep key": (b"}" + DEEP_TUPLE + b"Ns", "limit"),
    "a deep member of a set": (b"\x8f(" + DEEP_TUPLE + b"\x90", "limit"),
    "a deep key for a constructor": (b"ccollections\nOrderedDict\n" + DEEP_TUPLE + b"N\x86\x85\x85R", "not a valid"),
    "a deep state": (b"ca\nb\n)\x81" + DEEP_TUPLE + b"b", "nested past the limit"),
    "open marks": (b"(" * 200_000, "nested past the limit"),
    "a list in itself": (b"]2a", "nested past the limit"),
    "a doubling tuple": (DOUBLING_TUPLE, "unfolds past the limit"),
    "a doubling key": (b"}" + DOUBLING_TUPLE + b"Ns", "unfolds past the limit"),
    "copies of a long size": (b"ctorch\nSize\nq\0(" + b"N" * 50_000 + b"t\x85q\1" + b"h\0h\1R" * 50_000, "axes"),
    "copies of long arguments": (b"ca\nb\nq\0(" + b"N" * 50_000 + b"tq\1" + b"h\0h\1R" * 50_000, "arguments"),
    "sets": (b"\x8f" * 1_000_000, "limit of 65,536 sets"),
    "classes": (b"".join(b"ca\nb%d\n" % number for number in range(50_000)), "limit of 4,096 classes"),
    "a long number": (b"\x8b" + struct.pack("<I", 5000) + b"\1" * 5000, "too long"),
    **{f"a length of {code}": (code + struct.pack("<Q", 1 << 34), "cut short") for code in (b"\x8d", b"\x8e", b"\x96")},
}


@pytest.fixture
def little_memory():
    tracemalloc.start()
    yield
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 48 << 20


@pytest.mark.slow
@pytest.mark.parametrize("name", HOSTILE_PICKLES)
def test_a_hostile_pickle(little_memory, name):
    data, saying = HOSTILE_PICKLES[name]
    with pytest.raises(BridgeError, match=f"the file.*{saying}"):
        inert.loads(data + b".", "the file")


def test_a_huge_memo_index_costs_nothing(little_memory):
    assert inert.loads(b"K\7r\xff\xff\xff\x7fp999999999999\n0j\xff\xff\xff\x7f.", "file") == 7


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        (b'{"a":' + b"[" * 100_000, "limit of 64 levels"),
        (b'{"a":' + b"[" * 100 + b"]" * 100 + b"}", "limit of 64 levels"),
        (b'{"a":[' + b"[]," * 2_100_000 + b"0]}", "limit of 4,000,000 JSON values"),
        (b'{"a":' + b"9" * 100_000 + b"}", "not valid JSON"),
        (b'{"a":1,"a":2}', "given twice"),
    ],
    ids=["unclosed", "deep", "wide", "digits", "twice"],
)
def test_hostile_json_and_headers(little_memory, tmp_path, text, saying):
    (tmp_path / "config.json").write_bytes(text)
    (tmp_path / "m.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    for read, name in ((read_json, "config.json"), (safetensors.read_header, "m.safetensors")):
        with pytest.raises(BridgeError, match=f"{name}.*{saying}"):
            read(tmp_path / name)


def test_huge_files_are_not_read(little_memory, scratch):
    size = 3 << 30
    for name, read in (
        ("config.json", read_json),
        ("m.safetensors", safetensors.read_header),
        (".metadata", lambda path: open_torch_dist(path.parent)),
        ("common.pt", archive_reader.load),
    ):
        (scratch / name).write_bytes(struct.pack("<Q", size - 8))
        os.truncate(scratch / name, size)
        with (scratch / name).open("ab") as file:  # The end of a zip file that is all directory.
            file.write(b"PK\5\6" + struct.pack("<4H2IH", 0, 0, 1, 1, size, 0, 0))
        with pytest.raises(BridgeError, match=f"{name}.*limit"):
            read(scratch / name)


KEYS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text() | st.tuples(st.integers(), st.text())
VALUES = st.recursive(
    KEYS | st.integers() | st.floats(allow_nan=False),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(KEYS, inner)
        | st.dictionaries(KEYS, inner).map(OrderedDict)
        | inner.map(lambda shared: [shared, shared])
    ),
    max_leaves=12,
)


@given(VALUES, st.integers(0, 5))
def test_plain_values_are_read_as_pickle_reads_them(value, protocol):
    assert inert.loads(pickle.dumps(value, protocol), "file") == value


def test_values_of_the_newer_protocols():
    value = [
        b"",
        b"x" * 300,
        bytearray(b"y"),
        {1, "a"},
        frozenset([(2, 3)]),
        "\ud800",
        [str(n) for n in range(3000)] * 2,
    ]
    assert inert.loads(pickle.dumps(value, 5), "file") == value


def test_an_archives_pickle_is_checked_unless_torch_saved_no_checksums(tmp_path):
    path = tmp_path / "common.pt"
    torch.save({"rope": 12345}, path)
    path.write_bytes(path.read_bytes().replace(struct.pack("<H", 12345), struct.pack("<H", 12344), 1))
    with pytest.raises(BridgeError, match="CRC-32"):
        archive_reader.load(path)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"rope": 12345}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert archive_reader.load(path) == {"rope": 12345}


@given(st.lists(st.tuples(st.integers(0, 39), st.integers(1, 25)), max_size=12), st.booleans())
def test_a_checksum_is_checked_exactly_when_all_bytes_were_seen(reads, damaged):
    data = memoryview(random.Random(0).randbytes(40))
    checksum, seen = Checksum(Claim(None, 100, 40, zlib.crc32(data) ^ damaged, "chunk")), set()
    for start, size in reads:
        seen |= set(range(40)[start : start + size])
        if damaged and len(seen) == 40:
            with pytest.raises(BridgeError, match="chunk is damaged"):
                checksum.see(100 + start, data[start : start + size])
            return
        checksum.see(100 + start, data[start : start + size])


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_files_raise_only_bridge_errors(tmp_path, name):
    target, rng, accepted = TARGETS[name], random.Random(0), 0
    seeds = target.seeds(tmp_path)
    assert all(target.accepts(tmp_path, seed) for seed in seeds)
    for _ in range(400):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 2)):
            at, size = rng.randrange(len(data)), rng.choice([1, 1, 1, 2, 4])
            other = data[rng.randrange(len(data)) :][:size]
            data[at : at + size] = rng.choice([rng.randbytes(size), b"\xff" * size, bytes(size), other, b""])
        accepted += target.accepts(tmp_path, bytes(data))
    assert 0 < accepted < 400
