"""Where trials run: on this machine, on Dask or on Slurm."""
