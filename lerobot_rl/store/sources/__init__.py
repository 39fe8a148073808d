"""The labels of imported datasets: logs that live with their files, laid over whatever is imported from those."""
