"""The table of episodes: measures of their quality, the flags that follow from those, and selections by them."""
