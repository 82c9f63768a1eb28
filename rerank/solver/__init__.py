"""The optimiser. It works on numbered users, items and segments, and never sees an id."""
