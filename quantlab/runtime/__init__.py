"""The torch executor of ML Programs."""
