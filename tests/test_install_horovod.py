"""The build itself runs in `make test`'s set-up. These are its refusals."""

import pytest

from ascwfbp.cli import main
from ascwfbp.tools import install_horovod
from ascwfbp.tools.processes import CommandError


def test_missing_tools_are_named_before_anything_is_downloaded(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert main(["install-horovod", "--force"]) == 2
    message = capsys.readouterr().err
    assert all(f"apt-get install {name}" in message for name in ("g++", "cmake", "libopenmpi-dev"))
    assert not list(tmp_path.iterdir())


def test_another_source_package_is_refused(tmp_path):
    archive = tmp_path / "horovod-0.28.1.tar.gz"
    archive.write_bytes(b"something else")
    with pytest.raises(CommandError, match="SHA-256"):
        install_horovod._unpack(archive)
