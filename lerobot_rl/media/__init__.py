"""Camera frames and video: encoding, decoding and resizing them."""
