"""Camera frames: encoding, decoding and resizing them."""
