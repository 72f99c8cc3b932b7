"""`map`: snapshots become one deconvolved map of the sky."""
