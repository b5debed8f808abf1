"""A teacher's log-probabilities on disk, in the cache.

An example's are found by a digest of its tokens. So they serve every epoch, and every run that has the same rows.
"""

import hashlib
import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from homespun.data.batching import Example
from homespun.objectives.base import TopLogprobs
from homespun.storage.cache import cache_entry, explain_full_cache
from homespun.storage.direct_io import DiskError

KIND = "teachers"  # of cache entry
FILE = "logprobs.sqlite"
SCHEMA = "CREATE TABLE IF NOT EXISTS examples (digest BLOB PRIMARY KEY, crc32 INTEGER, entries BLOB)"
PAGE_BYTES = 512  # with SQLite's default of 4,096, short answers would leave half of the file empty
LOCK_SECONDS = 600  # for which a process waits while another writes
DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def entry_dtype(vocab_size: int) -> np.dtype[np.void]:
    """Of one token at one position. The log-probability stays exact, as that of the rest follows from their sum."""
    return np.dtype([("id", "<u2" if vocab_size <= 2**16 else "<u4"), ("logprob", "<f4")])


def digest(example: Example) -> bytes:
    return hashlib.blake2b(np.array([example.inputs, example.targets], "<i4").tobytes(), digest_size=16).digest()


class StoredTeacher:
    def __init__(self, key: object, k: int, vocab_size: int) -> None:
        """`key` stands for all else that the log-probabilities depend on."""
        self.path = cache_entry(KIND, (key, k, vocab_size)) / FILE
        self.k = k
        self.dtype = entry_dtype(vocab_size)

    def top_logprobs(self, examples: Sequence[Example]) -> list[TopLogprobs]:
        with self._database() as database:
            return [self._read(database, example) for example in examples]

    def missing(self, examples: Iterable[Example]) -> list[Example]:
        query = "SELECT 1 FROM examples WHERE digest = ?"
        with self._database() as database:
            return [example for example in examples if not database.execute(query, [digest(example)]).fetchone()]

    def add(self, examples: Sequence[Example], tops: Sequence[TopLogprobs]) -> None:
        """All of them or none. What another run has stored meanwhile stays."""
        with self._database() as database:
            for example, top in zip(examples, tops, strict=True):
                entries = np.rec.fromarrays(list(top), dtype=self.dtype).tobytes()
                row = (digest(example), zlib.crc32(entries), entries)
                database.execute("INSERT OR IGNORE INTO examples VALUES (?, ?, ?)", row)

    def _read(self, database: sqlite3.Connection, example: Example) -> TopLogprobs:
        row = database.execute("SELECT crc32, entries FROM examples WHERE digest = ?", [digest(example)]).fetchone()
        if row is None or row[0] != zlib.crc32(row[1]):
            database.create_function("checksum", 1, zlib.crc32)
            database.execute("DELETE FROM examples WHERE crc32 != checksum(entries)")
            database.commit()
            raise self._damaged()
        entries = np.frombuffer(row[1], self.dtype).reshape(-1, self.k)
        return TopLogprobs(entries["id"].astype(np.int32), entries["logprob"].copy())

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """For one transaction."""
        with explain_full_cache():
            self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with closing(sqlite3.connect(self.path, timeout=LOCK_SECONDS)) as database, database:
                database.execute(f"PRAGMA page_size = {PAGE_BYTES}")
                database.execute(SCHEMA)
                yield database
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode in DAMAGED:
                self.path.unlink(missing_ok=True)
                raise self._damaged() from error
            raise DiskError(
                f"Cannot use the teacher's log-probabilities in {self.path}: {error}. Free some space there, or set "
                "HOMESPUN_CACHE to a folder on another disk. Then the same command resumes."
            ) from error

    def _damaged(self) -> DiskError:
        return DiskError(
            f"The teacher's log-probabilities in {self.path} are damaged. The same command computes what is missing, "
            "and resumes."
        )
