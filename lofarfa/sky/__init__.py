"""Geometry, catalogue, masks, imaging, gains and simulation. Nothing here touches a file."""
