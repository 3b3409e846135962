"""`export` and its steps, which `tune` shares."""
