"""The ViT as it is exported: exact rewrites of the reference, and token merging."""
