"""One module per file format: the only place that knows a format's signs and order."""
