"""The JSON that the page reads, under /api."""

from starlette.routing import Route


def routes(catalog: object) -> list[Route]:
    return []
