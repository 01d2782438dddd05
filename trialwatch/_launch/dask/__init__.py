"""Workers on a Dask cluster. Dask places and replaces them; the database does the rest."""
