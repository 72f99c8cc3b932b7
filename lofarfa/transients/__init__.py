"""A blind search for transients: what changes in the residual of the steady sky."""
