"""From an artefact's tensors to the answers that people use: classes, boxes and maps."""
