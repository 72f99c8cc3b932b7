"""`calibrate`: gains from the sky, a station's table, and the health of its antennas."""
