"""The report on a compiled model: its data, and its forms as text and as a page."""
