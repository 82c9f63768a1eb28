"""Serving one request at a time."""
