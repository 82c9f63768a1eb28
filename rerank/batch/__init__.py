"""Re-ranking everybody's candidates at once."""
