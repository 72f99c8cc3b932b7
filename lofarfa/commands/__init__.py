"""The verbs: whole runs, from inputs to a folder of results."""
