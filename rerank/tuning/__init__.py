"""Choosing the trade-off between diversity and loss."""
