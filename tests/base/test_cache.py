import pytest

from ascwfbp.base import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCWFBP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_found_by_its_kind_and_key():
    cache.write("plans", {"a": 1, "b": [2]}, "é")
    assert cache.read("plans", {"b": (2,), "a": 1}) == "é"
    assert cache.read("plans", {"a": 2, "b": [2]}) is None
    assert cache.read("other", {"a": 1, "b": [2]}) is None


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-3],
        lambda data: b"",
        lambda data: b"[]",
        lambda data: b"\xff\xfe\x00",
        lambda data: data.replace(b"kept", b"kelp"),
        lambda data: data.replace(b'"version": 1', b'"version": 99'),
    ],
)
def test_a_damaged_entry_is_a_miss(folder, damage):
    cache.write("plans", 1, "kept")
    (path,) = (folder / "plans").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("plans", 1) is None


def test_a_folder_that_cannot_be_written_is_no_error(folder):
    folder.write_text("a file")
    cache.write("plans", 1, "lost")
    assert cache.read("plans", 1) is None
