"""`homespun serve`: the OpenAI API and the page. Start at `app.py`."""
