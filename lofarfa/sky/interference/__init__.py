"""Finding, judging and placing interference. Matrices here span the inputs of both feeds, X before Y."""
