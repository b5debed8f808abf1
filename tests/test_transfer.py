"""Sets of files between machines, through a real gateway on loopback."""

import hashlib
import json
import logging
import os
import random
from pathlib import Path

import pytest
from supervisor_support import in_threads
from support import posix
from transfer_support import serving

import homespun
from homespun.cluster import transfer, transfer_progress
from homespun.cluster.connection import BadMessage, Disconnected
from homespun.errors import HomespunError, InputError
from homespun.storage import digests
from homespun.storage.cache_use import using_cache
from homespun.storage.shared_files import SharedFiles, content_of, received_folder

BLOCK = 100
LARGE = random.Random(0).randbytes(10 * BLOCK + 7)
FILES = {"weights": LARGE, "a/b/café 1.txt": b"wool", "a/again.txt": b"wool", ".empty": b""}


@pytest.fixture
def sender(monkeypatch, tmp_path):
    monkeypatch.setenv("HOMESPUN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(transfer, "BLOCK_BYTES", BLOCK)
    with serving() as sender:
        yield sender


def offered(sender, files=FILES):
    """The files are offered from the disk, and their listing has been fetched."""
    for number, content in enumerate(files.values()):
        Path(f"file-{number}").write_bytes(content)
    shared = sender.offer.add({name: Path(f"file-{number}") for number, name in enumerate(files)})
    sender.source.listing(shared, "the data")
    sender.sent = sender.calls = 0
    return shared


def announced(sender, listing, **changes):
    """A listing that `Offer.add` would not have made."""
    data = json.dumps(listing).encode()
    sender.offer.add({"listing": data})
    fields = {"digest": content_of(data).digest, "listing_bytes": len(data), "count": len(listing)}
    return SharedFiles(**fields | {"total_bytes": sum(size for _, size in listing.values())} | changes)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_content_is_sent_once_and_then_kept(sender):
    shared = offered(sender)
    with pytest.raises(InputError, match="Join the run again"):
        received_folder(shared)
    folder = sender.source.fetch(shared, "the data")
    assert contents(folder) == FILES
    assert (sender.sent, sender.calls) == (len(LARGE) + 4, 1)
    assert sender.source.fetch(shared, "the data") == folder == received_folder(shared)
    assert sender.calls == 1
    assert contents(sender.source.fetch(sender.offer.add({}), "nothing")) == {}


def test_many_files_take_few_requests(sender, monkeypatch):
    requests = []
    send_json = transfer.Connection.send_json
    monkeypatch.setattr(transfer.Connection, "send_json", lambda *call: (requests.append(call[1]), send_json(*call)))
    files = {f"{number}.png": b"%d" % number for number in range(transfer.FILES_PER_REQUEST + 1)}
    assert contents(sender.source.fetch(sender.offer.add(files), "the images")) == files
    assert [len(each.wanted) for each in requests if hasattr(each, "wanted")] == [1, transfer.FILES_PER_REQUEST, 1]


def test_a_cut_transfer_goes_on_from_its_last_byte(sender):
    shared = offered(sender)
    sender.cuts = [3, 2, 0]
    with pytest.raises(Disconnected, match="only the rest"):  # It dials again for as long as that brings something.
        sender.source.fetch(shared, "the data")
    assert sender.calls == 3
    assert shared.find() is None
    assert contents(sender.source.fetch(shared, "the data")) == FILES
    assert sender.sent == len(LARGE) + 4


@pytest.mark.parametrize("left", [b"x" * 150, b"x" * len(LARGE), LARGE + b"x"], ids=["part", "whole", "more"])
def test_a_damaged_partial_file_is_fetched_again(sender, left):
    shared = offered(sender)
    (shared.entry / "incoming").mkdir()
    (shared.entry / "incoming" / hashlib.sha256(LARGE).hexdigest()).write_bytes(left)
    assert contents(sender.source.fetch(shared, "the data")) == FILES


def test_of_a_damaged_copy_only_the_damage_is_fetched_again(sender):
    shared = offered(sender)
    folder = sender.source.fetch(shared, "the data")
    (folder / "a/again.txt").write_bytes(b"flax")
    (shared.entry / "listing.json").write_text("{}")
    sender.sent = 0
    assert contents(sender.source.fetch(shared, "the data")) == FILES
    assert sender.sent == shared.listing_bytes + 4


@pytest.mark.parametrize("now", [LARGE[::-1], LARGE[:250], None], ids=["changed", "shorter", "gone"])
def test_a_file_that_is_no_longer_as_offered_is_refused(sender, now):
    shared = offered(sender)
    Path("file-0").unlink()
    if now:
        Path("file-0").write_bytes(now)
    with pytest.raises(HomespunError, match="copy of the data is not what it announced"):
        sender.source.fetch(shared, "the data")
    assert shared.find() is None


def test_only_what_was_offered_is_served(sender):
    secret = content_of(Path("corpus.jsonl").read_bytes())
    with pytest.raises(HomespunError, match="not what it announced"):
        sender.source.fetch(announced(sender, {"corpus.jsonl": secret}), "the data")
    with sender.connect() as connection:
        connection.send_bytes(json.dumps({"wanted": [[os.path.abspath("corpus.jsonl"), 0]]}).encode())
        with pytest.raises(Disconnected):
            connection.receive_bytes(BLOCK)


UNSAFE = [
    *("../x", "a/../../x", "/x", "a//x", "./x", "x/", "", "..", "..\\x", "C:x", "C:/x", "x:stream", "x\0", "\x1b[2Jx"),
    *("NUL", "a/aux.png", "com1 .txt", "x.", "x ", "PROGRA~1/x", "x" * 300),
]


@pytest.mark.parametrize(
    "names",
    [[name] for name in UNSAFE] + [["a", "A"], ["é", "e\u0301"], ["a", "a/b"], ["a/b", "a"], ["a/b", "A/c"]],
    ids=lambda names: ascii(names)[:24],
)
def test_names_that_some_system_would_misread_are_refused_on_both_sides(sender, names):
    with pytest.raises(InputError, match="from one machine to another"):
        sender.offer.add(dict.fromkeys(names, b"wool"))
    sender.offer.add({"x": b"wool"})
    with pytest.raises(InputError, match="from one machine to another") as refusal:
        sender.source.fetch(announced(sender, dict.fromkeys(names, content_of(b"wool"))), "the data")
    assert str(refusal.value).isprintable()
    assert b"wool" not in contents(Path()).values()


@posix
def test_nothing_is_written_through_a_link(sender):
    shared = offered(sender)
    Path("mine").write_bytes(LARGE[:5])
    (shared.entry / "incoming").mkdir()
    (shared.entry / "incoming" / hashlib.sha256(LARGE).hexdigest()).symlink_to(Path("mine").absolute())
    assert contents(sender.source.fetch(shared, "the data")) == FILES
    assert Path("mine").read_bytes() == LARGE[:5]


def test_no_more_is_taken_than_was_announced(sender):
    digest, size = content_of(LARGE)
    sender.offer.add({"x": LARGE})
    for changes in ({"count": 0}, {"total_bytes": 10}):
        with pytest.raises(InputError, match="other files than it had announced"):
            sender.source.fetch(announced(sender, {"x": (digest, size)}, **changes), "the data")
    with pytest.raises(InputError, match="cannot be read"):
        sender.source.fetch(announced(sender, {"x": ("../x", size)}), "the data")
    with pytest.raises(BadMessage, match="where 10 are allowed"):
        sender.source.fetch(announced(sender, {"x": (digest, 10)}), "the data")
    with pytest.raises(BadMessage, match="where 2 are allowed"):
        sender.source.fetch(announced(sender, {"y": (digest, size)}, listing_bytes=2), "the data")


def test_the_disk_must_have_room_before_anything_is_sent(sender, monkeypatch):
    shared = offered(sender)
    monkeypatch.setattr(transfer, "free_space", lambda folder: transfer.SPARE_DISK_BYTES + len(LARGE))
    with pytest.raises(InputError, match=r"Receiving the data needs .* HOMESPUN_CACHE"):
        sender.source.fetch(shared, "the data")
    assert sender.sent == 0


def test_two_joiners_with_one_cache_fetch_once(sender):
    shared = offered(sender)
    first, second = in_threads(lambda index: sender.source.fetch(shared, "the data"), 2)
    assert first == second == shared.find()
    assert sender.sent == len(LARGE) + 4


def test_a_large_file_is_not_hashed_again_once_it_has_arrived(sender, monkeypatch):
    shared = offered(sender)
    monkeypatch.setattr(digests, "LARGE_FILE_BYTES", BLOCK)
    folder = sender.source.fetch(shared, "the data")
    monkeypatch.setattr(digests, "_sha256", lambda path: pytest.fail(f"{path} is hashed again"))
    assert digests.file_digest(folder / "weights") == hashlib.sha256(LARGE).hexdigest()


def test_progress_is_shown(sender, monkeypatch, caplog):
    monkeypatch.setattr(transfer, "QUIET_BYTES", 0)
    monkeypatch.setattr(transfer_progress, "SECONDS_BETWEEN_LINES", 1e-9)
    with caplog.at_level(logging.INFO, "homespun"):
        sender.source.fetch(offered(sender), "the data")
    assert caplog.messages[0] == "Receiving the data: 0.0 MB"
    assert caplog.messages[-1].endswith("/s, 0 s left")


def test_clean_removes_whole_and_unfinished_transfers_unless_they_are_in_use(sender):
    with using_cache():
        whole, cut = offered(sender, {"a": b"wool"}), sender.offer.add({"b": LARGE})
        sender.source.fetch(whole, "the data")
        sender.cuts = [-1, 2, 0]
        with pytest.raises(Disconnected):
            sender.source.fetch(cut, "the data")
        assert homespun.clean(yes=True).items == []
    assert [item.reason for item in homespun.clean(yes=True).items] == ["files from other machines"] * 2
    assert list(Path("cache/received").iterdir()) == []
