"""`unmix`: signatures from voltage samples."""
