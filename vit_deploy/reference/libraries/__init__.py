"""Each module here has one library open a checkpoint and run it, with no help from our loaders."""
