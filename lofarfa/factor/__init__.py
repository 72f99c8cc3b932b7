"""Factor analysis: arrays in, arrays out, and no astronomy."""
