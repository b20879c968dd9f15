"""Each kernel, composed of its parts."""
