"""All model computation, behind the Engine protocol."""
