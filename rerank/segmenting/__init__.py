"""Learning user segments from interactions."""
