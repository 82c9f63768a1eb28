"""Measuring the audiences of any recommender's lists."""
