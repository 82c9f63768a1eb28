"""Conversion from tables to validated arrays: columns, ids, layouts and whole problems."""
