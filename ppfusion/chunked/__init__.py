"""Data larger than memory, on Dask. Dask itself is imported only when such data arrive."""
