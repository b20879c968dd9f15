"""The store: its entries, their damage, and its limit."""

import os

import pytest

from sdfg_mma import MmaError
from sdfg_mma.cache import Cache, cache_dir, key_of, private_copy, size_limit

KEYS = [key_of("ptx", number) for number in range(4)]


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[5] ^= 1
    file.write_bytes(content)


def replace_by(make):
    def damage(file):
        file.unlink()
        make(file)

    return damage


DAMAGES = {
    "cut": lambda file: os.truncate(file, 60),
    "empty": lambda file: os.truncate(file, 0),
    "longer": lambda file: file.write_bytes(file.read_bytes() + b"\n"),
    "a bit": flip_a_bit,
    "another entry": lambda file: file.write_bytes(file.with_name(KEYS[1]).read_bytes()),
    "a folder": replace_by(lambda file: (file / "inside").mkdir(parents=True)),
    "a dead link": replace_by(lambda file: file.symlink_to("nowhere")),
    "a pipe": replace_by(os.mkfifo),
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_made_again(damage, tmp_path):
    cache = Cache(tmp_path)
    for key in KEYS[:2]:
        cache.put(key, key.encode() * 3)
    DAMAGES[damage](cache.folder / KEYS[0])
    assert cache.get(KEYS[0]) is None
    assert cache.get_or_make(KEYS[0], lambda: b"again") == b"again" == Cache(tmp_path).get(KEYS[0])


def test_the_least_recently_used_are_evicted(tmp_path, monkeypatch):
    monkeypatch.setenv("SDFG_MMA_CACHE_LIMIT", "3.5K")
    for age, key in enumerate(KEYS[:3]):
        Cache(tmp_path).put(key, bytes(1000))
        os.utime(tmp_path / "builds" / key, (age, age))
    (other := tmp_path / "builds" / "notes.txt").write_bytes(bytes(9000))
    cache = Cache(tmp_path)
    assert cache.get(KEYS[0])
    cache.put(KEYS[3], bytes(1000))
    assert {name for name, _ in cache.entries()} == {KEYS[0], KEYS[2], KEYS[3]} and not cache.has_dropped
    cache.put(KEYS[1], bytes(5000))
    assert cache.size() <= cache.limit and cache.has_dropped and other.exists()


def test_a_folder_that_cannot_be_written_keeps_nothing_and_stops_nothing(tmp_path):
    (tmp_path / "builds").touch()
    cache = Cache(tmp_path)
    assert cache.get_or_make(KEYS[0], lambda: b"made") == b"made" and cache.has_dropped and cache.size() == 0


@pytest.mark.parametrize(("text", "size"), [("1000", 1000), ("2G", 2**31), (" 1.5 MiB", 3 * 2**19), ("10kb", 10240)])
def test_the_limit_in_its_usual_spellings(text, size, monkeypatch):
    monkeypatch.setenv("SDFG_MMA_CACHE_LIMIT", text)
    assert size_limit() == size


@pytest.mark.parametrize("text", ["lots", "-1", "2 GG"])
def test_a_limit_that_is_no_size(text, monkeypatch):
    monkeypatch.setenv("SDFG_MMA_CACHE_LIMIT", text)
    with pytest.raises(MmaError, match="SDFG_MMA_CACHE_LIMIT"):
        size_limit()


def test_libraries_are_loaded_from_outside_the_cache():
    copy = private_copy("library.so", b"content")
    assert copy.read_bytes() == b"content" and cache_dir() not in copy.parents


def test_the_tests_have_a_cache_of_their_own(monkeypatch):
    own = cache_dir()
    monkeypatch.delenv("SDFG_MMA_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", os.getcwd())
    assert own.samefile(os.environ["SDFG_MMA_TEST_CACHE"]) and own != cache_dir()
