"""Files, URLs, image decoding and output ownership."""
