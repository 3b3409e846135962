"""What an artefact is: its manifest, target, precision and accuracy budget."""
