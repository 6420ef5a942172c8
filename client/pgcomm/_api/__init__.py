"""Groups and channels, as users call them."""
