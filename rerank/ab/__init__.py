"""Assigning users to the arms of an A/B test, and comparing the arms."""
