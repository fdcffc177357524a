"""The recovery of a cache table from damaged shards, and its deletion."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from dakb_mm.features.cache import FeatureTable, remove_tables

TABLE_NAME = "0" * 32
KEYS = list("abcd")
ROWS = torch.arange(24.0).view(4, 2, 3)
HEADER_BYTES = len("[[2, 3]]\n")
# The values, the key and the checksum.
ROW_BYTES = 24 + 32 + 4


@given(st.integers(0, 250))
def test_truncated_shard_keeps_its_complete_rows(tmp_path_factory, length):
    directory = tmp_path_factory.mktemp("cache")
    FeatureTable(directory, TABLE_NAME).append(KEYS, zip(ROWS))
    (path,) = directory.iterdir()
    path.write_bytes(path.read_bytes()[:length])

    table = FeatureTable(directory, TABLE_NAME)
    missing_keys = [key for key in KEYS if key not in table]
    complete_count = min(max(length - HEADER_BYTES, 0) // ROW_BYTES, 4)
    assert missing_keys == KEYS[complete_count:]
    table.append(missing_keys, zip(ROWS[complete_count:]))
    table.refresh()
    assert torch.equal(table.read(list("dac"))[0], ROWS[[3, 0, 2]])


@given(st.integers(0, HEADER_BYTES + 4 * ROW_BYTES - 1))
def test_corrupt_byte_invalidates_its_row_or_its_shard(tmp_path_factory, byte_index):
    directory = tmp_path_factory.mktemp("cache")
    writer = FeatureTable(directory, TABLE_NAME)
    writer.append(KEYS, zip(ROWS))
    writer.refresh()
    (path,) = directory.iterdir()
    content = bytearray(path.read_bytes())
    content[byte_index] ^= 1
    path.write_bytes(content)
    writer.drop_damaged_rows(KEYS)

    table = FeatureTable(directory, TABLE_NAME)
    valid_keys = [key for key in KEYS if key in table]
    assert len(valid_keys) == (0 if byte_index < HEADER_BYTES else 3)
    for key in valid_keys:
        assert torch.equal(table.read([key])[0][0], ROWS[KEYS.index(key)])
    if valid_keys:
        assert [key for key in KEYS if key in writer] == valid_keys


def test_remove_tables_keeps_unrelated_files(tmp_path):
    FeatureTable(tmp_path, TABLE_NAME).append(["a"], [(torch.ones(1),)])
    (tmp_path / "unrelated.rows").touch()
    remove_tables(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["unrelated.rows"]
