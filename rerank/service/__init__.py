"""The HTTP service behind `rerank serve`: a supervisor and its worker processes."""
