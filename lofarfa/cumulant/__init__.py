"""Source separation from fourth-order cumulants: arrays in, arrays out."""
