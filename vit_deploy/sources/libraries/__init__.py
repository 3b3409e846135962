"""One file for each library that can open a model. Each returns a `LibraryModel`."""
