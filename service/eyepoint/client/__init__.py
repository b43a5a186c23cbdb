"""The HTTP client. Importing it loads neither OpenCV nor any model."""

from eyepoint.client.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
