"""The baseline re-rankers. Each `build_*` function maps a `Case` to a `Method`.

Like `diversify`, all keep a user's best `keep` candidates and order a list by score, so that none
loses accuracy through the order of its lists.
"""
