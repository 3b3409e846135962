"""The HTTP server: a thin layer over `Model.aclassify` and `Model.aembed`."""
