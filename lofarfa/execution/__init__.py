"""Running work and keeping its results safe. Nothing here knows of astronomy."""
