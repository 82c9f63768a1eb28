"""Candidates from trained recommenders. A library is imported only when it is used."""
