"""Moving a product's neighbours into it."""
