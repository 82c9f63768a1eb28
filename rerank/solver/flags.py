"""Per-row flags, which carry the rules on candidate pairs into the kernels.

`flags` has one byte per row. Without such rules it is None, and numba compiles the kernels without
the branches that read it.
"""

from rerank.jit import Array, inlined, to_unsigned

# Scores at or below this are padding, which includes -inf and the most negative float32.
PADDING = -3.4e38
REMOVED, PINNED, PREVIOUS, UNPROMOTABLE = 1, 2, 4, 8


@inlined
def has_flag(flags: Array | None, row: int, bits: int) -> bool:
    """Return whether any of `bits` is set in the flags of `row`."""
    if flags is None:
        return False
    return bool(flags[to_unsigned(row)] & bits)
