"""Text, plots and HTML: the only code that prints."""
