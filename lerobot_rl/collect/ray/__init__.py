"""Playing episodes on Ray workers. Nothing here starts Ray until `Workers` are made."""
