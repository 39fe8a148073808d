"""What goes around any Gymnasium env: pacing, a learned reward and intervention."""
