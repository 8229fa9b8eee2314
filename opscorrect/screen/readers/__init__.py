"""One reader for each storage structure.

`ome_zarr`, `scallops` and `files` list images by plate, well and tile (`discovery.Reader`). `cellprofiler`,
`path_column` and `precropped` take each cell's files from the cell table. `ngio` reads tables inside a store, and
`harmony`, `ome_tiff` and `czi` add what those formats declare.
"""
