"""The JSON that the page reads, under /api. Start at `endpoints.py`; `shapes.py` says what each route gives."""

from homespun.serving.run_api.endpoints import routes

__all__ = ["routes"]
