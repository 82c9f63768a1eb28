"""What every result is shown with: text tables, charts and the HTML page."""
