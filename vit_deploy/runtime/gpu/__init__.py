"""What the GPU backends share: buffers, streams, and decoding and resizing on the device."""
