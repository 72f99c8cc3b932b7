"""`convert`, `info` and `read`: the inputs as they are, in another form."""
