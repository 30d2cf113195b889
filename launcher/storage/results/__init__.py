"""The "plain" HDF5 layout of `results.h5` and `save_h5py`: one dataset for each leaf."""
