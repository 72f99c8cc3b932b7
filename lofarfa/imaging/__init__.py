"""`image`: the sky before and after the bright sources are isolated."""
