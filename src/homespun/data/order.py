"""A shuffle that needs no state and no table, so a batch is a pure function of seed and step."""

import hashlib


def shuffled(index: int, count: int, seed: int, epoch: int) -> int:
    """Where a permutation of range(count) sends `index`: a Feistel network, repeated until it lands in range."""
    bits = max(2, ((count - 1).bit_length() + 1) // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for turn in range(6):
            noise = hashlib.blake2b(f"{seed} {epoch} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, left ^ (int.from_bytes(noise, "little") & mask)
        index = left << bits | right
        if index < count:
            return index
