"""The exact HDF5 encoding of pytrees, which checkpoints use."""
