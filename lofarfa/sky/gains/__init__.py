"""Gains from the sky alone: per matrix, over time and band, and what they say of the antennas."""
