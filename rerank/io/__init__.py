"""Conversion between files and Arrow tables. This layer does not interpret columns."""
