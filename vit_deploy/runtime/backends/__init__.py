"""One file for each library that runs an artefact."""
