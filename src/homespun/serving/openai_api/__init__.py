"""OpenAI's API for models, chat completions and completions. Start at `endpoints.py`."""

from homespun.serving.openai_api.endpoints import routes
from homespun.serving.openai_api.errors import error_response

__all__ = ["error_response", "routes"]
