"""Arrays that stay on disk: HDF5, Zarr, NumPy, and those that other libraries have opened."""
