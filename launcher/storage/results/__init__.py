"""The plain HDF5 layout of `results.h5`: one dataset for each leaf."""
