"""The points of a sweep: grids, random draws, points files and search spaces."""
