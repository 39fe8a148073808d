"""A regular package, or one called `tests` that another distribution has installed would be found first."""
