"""The plain PyTorch ViT, and recognising one in a source's module."""
