"""The parts of the stage `subtract`: one subband's quiet level, its causes, and their removal."""
