"""`simulate` and `demo`: observations with known truth."""
