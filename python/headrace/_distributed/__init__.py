"""Groups, gradient averaging and resharding, as far as the frameworks share them."""
