"""Settings, defined once: options, help, recipes and run.yaml all come from these dataclasses."""
