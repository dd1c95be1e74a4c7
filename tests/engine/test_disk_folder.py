"""The folder of saved pages: its format, its bound, its owner, and files that are not sound."""

import errno
import fcntl
import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from support.scripted_disk import damage

from truetoken.batch import CacheStore
from truetoken.engine.cache.disk.folder import PageFolder
from truetoken.engine.cache.disk.names import PageNames
from truetoken.engine.cache.disk.page_file import PageFile
from truetoken.errors import LoadError

SIZE = 4000  # one block of the disk, with the header


def name(number):
    return f"{number:040x}.block"


def page(number):
    file = PageFile(SIZE)
    file.page[:] = np.random.default_rng(number).integers(0, 256, SIZE, np.uint8)
    return file


def save(folder, number):
    return folder.write(name(number), page(number), time.time_ns())


def reads(folder, number):
    found = PageFile(SIZE)
    return folder.read(name(number), found) and (found.page == page(number).page).all()


def kept(folder):
    return sorted(int(path.stem, 16) for path in folder.path.glob("*.block"))


@pytest.fixture
def folder(tmp_path):
    return PageFolder(str(tmp_path / "cache"), 5 * 4096)


def test_version_1_of_the_names_and_the_header():
    names = PageNames("model", ("salt", None, ()), list(range(20)))
    assert [names.of(store, end) for store, end in zip(CacheStore, (16, 20, 3), strict=True)] == [
        "4e3d5016e333d4a9eee1fab7da3747265a5f9029.block",
        "03b46afd44cb373e3f0585fde7784c78e6069335.window",
        "5fb2432d9c1463c4241978f77b3563938bf226d1.state",
    ]
    (file := PageFile(9)).page[:] = range(9)
    header = bytes.fromhex("74727565746f6b656e2d6b76010000009ea3b5abd4eac414b0db13eb321e0175")
    assert file.seal(name(1)) == (header + bytes(range(9))).ljust(4096, b"\0")


def test_a_file_of_another_version_is_a_miss(folder):
    save(folder, 1)
    path = folder.path / name(1)
    path.write_bytes(path.read_bytes().replace(b"truetoken-kv\1", b"truetoken-kv\2"))
    assert not folder.read(name(1), PageFile(SIZE))


def test_any_damage_is_a_miss_and_removes_the_file(folder):
    rng = random.Random(0)
    for _ in range(300):
        assert save(folder, 2) and save(folder, 1) and reads(folder, 1)
        damage(folder.path / name(1), rng, [folder.path / name(2)])
        assert not (folder.read(name(1), PageFile(SIZE)) or folder.has(name(1)))


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_what_is_no_file_is_a_miss(folder, make):
    make(folder.path / name(1))
    assert not reads(folder, 1)
    assert all(save(folder, number) for number in range(2, 12))


def test_a_file_system_without_direct_io_serves_too(folder, monkeypatch):
    def refuse(descriptor, command, flags):
        if flags:
            raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(fcntl, "fcntl", refuse)
    assert save(folder, 1) and reads(folder, 1)


def test_only_its_owner_can_read_it(tmp_path):
    previous = os.umask(0)
    try:
        save(folder := PageFolder(str(tmp_path / "cache"), 1 << 20), 1)
        folder.path.chmod(0o777)  # as a careless copy leaves it
        PageFolder(str(tmp_path / "cache"), 1 << 20)
    finally:
        os.umask(previous)
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_another_user_s_folder_is_refused(folder, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: folder.path.stat().st_uid + 1)
    with pytest.raises(LoadError, match="belongs to another user"):
        PageFolder(str(folder.path.parent), 1 << 20)


def test_a_file_in_the_folder_s_place_is_refused(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(LoadError, match="notes is a file, not a folder"):
        PageFolder(str(tmp_path / "notes"), 1 << 20)


def test_the_oldest_go_and_other_files_stay(folder):
    others = [folder.path / "notes.txt", folder.path.parent / name(0)]
    for path in others:
        path.write_bytes(bytes(1 << 16))
    for number in range(8):
        save(folder, number)
        folder.touch(name(1), time.time_ns())
    assert kept(folder) == [1, 4, 5, 6, 7]
    assert all(path.exists() for path in others)


@pytest.mark.parametrize("usage", [b"", bytes(16), None])
def test_a_lost_count_is_made_again(folder, usage):
    for number in range(12):
        path = folder.path / "usage"
        path.unlink(missing_ok=True) if usage is None else path.write_bytes(usage)
        save(folder, number)
    assert kept(folder) == [7, 8, 9, 10, 11]


def test_it_may_be_deleted_while_it_is_in_use(folder):
    save(folder, 1)
    shutil.rmtree(folder.path.parent)
    assert not reads(folder, 1)
    assert save(folder, 2) and reads(folder, 2)


def test_files_from_the_future_are_evicted_too(folder):
    for number in range(5):
        folder.write(name(number), page(number), time.time_ns() + 10**15)
    assert all(save(folder, number) for number in range(5, 10))
    assert kept(folder) == [5, 6, 7, 8, 9]


def test_it_leaves_room_on_the_disk_for_other_files(folder, monkeypatch):
    def statvfs(_):  # 100 blocks, of which the cache may take 3 before 5% are left
        return os.statvfs_result((4096, 4096, 100, 0, 8 - len(kept(folder)), 0, 0, 0, 0, 255))

    monkeypatch.setattr(os, "statvfs", statvfs)
    assert all(save(folder, number) for number in range(6))
    assert kept(folder) == [3, 4, 5]


def test_a_write_that_fails_leaves_nothing_behind(folder, monkeypatch):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "utime", fail)
        save(folder, 1)
    assert [path.name for path in folder.path.iterdir()] == ["usage"]
    assert all(save(folder, number) for number in range(9)) and len(kept(folder)) == 5


@pytest.mark.slow
def test_processes_share_one_bound(tmp_path):
    script = f"""
import os, sys, time
from truetoken.engine.cache.disk.page_file import PageFile
from truetoken.engine.cache.disk.folder import PageFolder
folder = PageFolder({str(tmp_path)!r}, 20 * 4096)
sys.stdin.read()
for number in range(400):
    name = f"{{os.getpid() * 1000 + number:040x}}.block"
    folder.write(name, PageFile(4000), time.time_ns())
"""
    writers = [
        subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) for _ in "ab"
    ]
    for process in writers:
        process.stdin.close()
    assert [process.wait() for process in writers] == [0, 0]
    assert len(list(tmp_path.glob("*/*.block"))) == 20
