"""The networks that agents share."""
