"""The stamps of a topic's latest messages, which vouch for a position after its witness has been replaced.

They come in blocks. The last is in the topic's state, and the earlier ones are a ring of notes, which goes
with the record. So the trail has half a megabyte at most, and one message in `BLOCK` writes a note.
"""

from ..log.transaction import Transaction

BLOCK = 64  # stamps
BLOCKS = 2048  # in the ring
WIDTH = 4  # bytes in a stamp


def extended(transaction: Transaction, last_block: bytes, first: int, count: int, stamp: int) -> bytes:
    """Add the stamp of ``count`` messages from the number ``first``, and return the new last block."""
    index, size = max(first - 2, 0) // BLOCK, BLOCK * WIDTH
    stamps = last_block + stamp.to_bytes(WIDTH, "big") * count
    *full, last_block = [stamps[at : at + size] for at in range(0, len(stamps), size)]
    for later, block in enumerate(full):
        transaction.set_note(_key(index + later), block)
    return last_block


def stamp_at(transaction: Transaction, last_block: bytes, seq: int) -> int:
    """The stamp of this message or, once the ring has come round, of a later one. For number 0 it is 0."""
    if not seq:
        return 0
    index, at = divmod(seq - 1, BLOCK)
    is_last = index == (transaction.state.next - 2) // BLOCK
    block = last_block if is_last else transaction.notes([_key(index)])[0] or b""
    return int.from_bytes(block[at * WIDTH : (at + 1) * WIDTH], "big")


def _key(index: int) -> str:
    return f"trail {index % BLOCKS}"
